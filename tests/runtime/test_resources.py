import os

import pytest

from jaxsocial.runtime import resources

GIB = 2**30
V2_MOUNT = "30 20 0:26 / {folder} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNTS = (
    "31 20 0:27 {root} {folder}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 20 0:28 {root} {folder}/memory rw - cgroup cgroup rw,memory"
)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A node of 64 cores and 512 GiB, of which the affinity mask leaves 48 cores."""
    pages = {"SC_PHYS_PAGES": 512 * GIB // 4096, "SC_PAGE_SIZE": 4096}
    monkeypatch.setattr(os, "sysconf", pages.__getitem__)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(48)), raising=False)
    monkeypatch.setattr(resources, "_PROC", tmp_path)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def limits(cgroup="", mounts="", files=None, root="/"):
        mounts = mounts.format(folder=tmp_path, root=root)
        for name, text in {"cgroup": cgroup, "mountinfo": mounts, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return resources.available_cores(), resources.available_memory() / GIB

    return limits


def test_without_limits_the_affinity_mask_and_the_machine_decide(node, monkeypatch):
    assert node() == (48, 512)
    assert node("0::/", V2_MOUNT, {"cpu.max": "max 100000\n", "memory.max": "max\n"}) == (48, 512)
    monkeypatch.delattr(os, "sched_getaffinity")
    assert node() == (64, 512)


def test_a_version_2_limit_of_a_parent_group_binds(node):
    files = {
        "job/cpu.max": "250000 100000\n",
        "job/memory.max": f"{8 * GIB}\n",
        "job/step/cpu.max": "max 100000\n",
        "job/step/memory.max": f"{16 * GIB}\n",
        "other/memory.max": f"{GIB}\n",
    }
    assert node("0::/job/step", V2_MOUNT, files) == (3, 8)


@pytest.mark.parametrize(("root", "inside"), [("/", "pod/7"), ("/pod/7", ".")])
def test_version_1_limits_on_a_node_and_in_a_container(node, root, inside):
    cgroup = "5:memory:/pod/7\n3:cpu,cpuacct:/pod/7\n0::/"
    files = {
        f"cpu/{inside}/cpu.cfs_quota_us": "50000\n",
        f"cpu/{inside}/cpu.cfs_period_us": "100000\n",
        f"memory/{inside}/memory.limit_in_bytes": f"{4 * GIB}\n",
    }
    assert node(cgroup, V1_MOUNTS, files, root) == (1, 4)
    files[f"cpu/{inside}/cpu.cfs_quota_us"] = "-1\n"
    files[f"memory/{inside}/memory.limit_in_bytes"] = f"{2**63 - 4096}\n"
    assert node(cgroup, V1_MOUNTS, files, root) == (48, 512)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CPUS_PER_TASK": 4, "CPUS_ON_NODE": 16, "MEM_PER_NODE": 2048}, (4, 2)),
        ({"CPUS_ON_NODE": 6, "MEM_PER_CPU": 1024}, (6, 6)),
        ({"CPUS_ON_NODE": 64, "MEM_PER_NODE": 0}, (48, 512)),  # --mem=0 asks for all
    ],
)
def test_slurms_grants_bind_without_cgroups(node, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert node() == expected
