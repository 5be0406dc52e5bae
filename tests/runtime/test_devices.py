import ctypes
import itertools
import platform
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxsocial.core.backend import Backend, has_triton
from jaxsocial.runtime import devices
from jaxsocial.runtime.devices import keep_freed_memory, local_backend, make_mesh


class Device:
    """Stands in for a `jax.Device`, with the attributes that its backend gives it."""

    def __init__(self, **attributes):
        vars(self).update(attributes)


def card(kind, capability="9.0", multiprocessors=132):
    attributes = {"compute_capability": capability, "core_count": multiprocessors}
    return Device(platform="gpu", device_kind=kind, **attributes)


H100 = card("NVIDIA H100 80GB HBM3")


@pytest.mark.parametrize(
    ("device", "settings", "dtype", "kernels"),
    [
        (Device(platform="cpu", device_kind="cpu"), {}, "float32", False),
        (Device(platform="cpu", device_kind="cpu"), {"precision": "bfloat16"}, "bfloat16", False),
        (Device(platform="tpu", device_kind="TPU v5 lite"), {}, "bfloat16", False),
        (H100, {}, "bfloat16", True),
        (H100, {"kernels": False}, "bfloat16", False),
        (H100, {"precision": "float32"}, "float32", False),
        (card("NVIDIA H200"), {}, "bfloat16", True),
        (card("NVIDIA H100 PCIe", multiprocessors=114), {}, "bfloat16", True),
        (card("NVIDIA H100 80GB HBM3", multiprocessors=12), {}, "bfloat16", False),  # under MPS
        (card("NVIDIA H100 80GB HBM3 MIG 7g.80gb"), {}, "bfloat16", False),
        (card("NVIDIA H20"), {}, "bfloat16", False),
        (card("NVIDIA A100-SXM4-80GB", "8.0"), {}, "bfloat16", False),
        (card("Tesla T4", "7.5"), {}, "float32", False),
        (card("Tesla V100-SXM2-16GB", "7.0"), {"precision": "bfloat16"}, "float32", False),
    ],
)
def test_precision_and_kernels_follow_the_device(monkeypatch, device, settings, dtype, kernels):
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    backend = local_backend(**{"precision": "auto", "kernels": True} | settings)
    assert (backend.platform, backend.dtype.name) == (device.platform, dtype)
    assert backend.kernels == (kernels and has_triton())


@pytest.mark.parametrize(
    ("variable", "value", "kernels"),
    [
        ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "100", True),
        ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "12.5", False),
        ("CUDA_MPS_SM_PARTITION", "a-partition", False),
    ],
)
def test_a_share_of_a_card_runs_no_kernels(monkeypatch, variable, value, kernels):
    monkeypatch.setattr(jax, "local_devices", lambda: [H100])
    monkeypatch.setenv(variable, value)
    assert local_backend("auto", kernels=True).kernels == (kernels and has_triton())


def gpu_nodes(*counts):
    """One process a GPU, dealt to the nodes in turn, as Slurm's cyclic distribution does."""
    nodes = [node for i in range(max(counts)) for node, count in enumerate(counts) if i < count]
    return [
        Device(platform="gpu", device_kind="NVIDIA H200", id=i, process_index=i, slice_index=node)
        for i, node in enumerate(nodes)
    ]


def tpu_slices(kind, topology, slices=1):
    cores = 2 if kind in ("TPU v2", "TPU v3", "TPU7x") else 1
    x, y, z = [*map(int, topology.split("x")), 1][:3]
    places = itertools.product(*map(range, (slices, z, y, x, cores)))
    return [
        Device(
            platform="tpu",
            device_kind=kind,
            id=i,
            process_index=i // (4 * cores),
            slice_index=slice_index,
            coords=coords[::-1],
            core_on_chip=core,
        )
        for i, (slice_index, *coords, core) in enumerate(places)
    ]


FLAT = "1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16"
CUBOID = "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x4x12 4x4x20 4x8x8"
TOPOLOGIES = {
    "TPU v2": "2x2 4x4 4x8 8x8",
    "TPU v3": "2x2 4x4 4x8 8x8 8x16",
    "TPU v4": CUBOID,
    "TPU v5 lite": FLAT,
    "TPU v5": CUBOID,
    "TPU v5p": CUBOID,
    "TPU v6 lite": FLAT,
    "TPU7x": CUBOID,
}


def assert_meshes_use_each_device_once(given):
    """Returns the meshes for 1 to 64 runs."""
    meshes = [make_mesh(members, given) for members in range(1, 65)]
    for members, mesh in enumerate(meshes, start=1):
        assert sorted(device.id for device in mesh.devices.flat) == [d.id for d in given]
        runs = mesh.shape["runs"]
        assert runs <= members and all(len(given) % n for n in range(runs + 1, members + 1))
    return meshes


def slices_of_each_run(mesh):
    return [len({device.slice_index for device in row}) for row in mesh.devices]


@pytest.mark.parametrize("counts", [(8,), (8, 8), (4, 4, 4), (1, 1), (8,) * 8, (4, 2), (3, 3)])
def test_meshes_on_gpu_nodes_keep_a_run_on_one_node_where_they_can(counts):
    for mesh in assert_meshes_use_each_device_once(gpu_nodes(*counts)):
        if all(count % mesh.shape["data"] == 0 for count in counts):
            assert set(slices_of_each_run(mesh)) == {1}


@pytest.mark.parametrize("kind", TOPOLOGIES)
def test_meshes_on_every_shape_of_tpu_slice(kind):
    for topology in TOPOLOGIES[kind].split():
        given = tpu_slices(kind, topology)
        assert_meshes_use_each_device_once(given)
        assert make_mesh(1, given[-1:]).size == 1  # as `predict` takes a host's own


@pytest.mark.parametrize("slices", [2, 3, 4])
@pytest.mark.parametrize(("kind", "topology"), [("TPU v6 lite", "4x4"), ("TPU v5", "2x2x4")])
def test_meshes_on_several_tpu_slices(kind, topology, slices):
    for mesh in assert_meshes_use_each_device_once(tpu_slices(kind, topology, slices)):
        if mesh.shape["runs"] % slices == 0:
            assert set(slices_of_each_run(mesh)) == {1}


def test_cpu_devices_share_half_of_the_jobs_memory(monkeypatch):
    cpu = SimpleNamespace(memory_stats=lambda: None)
    monkeypatch.setattr(jax, "local_devices", lambda: [cpu])
    monkeypatch.setattr(devices, "available_memory", lambda: 8000)
    assert devices.memory_limit() == 4000 // jax.local_device_count()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_allocator_changes_only_inside_its_scope(monkeypatch):
    class Statistics(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_int * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = Statistics

    def maps_a_large_block():
        before = mallinfo().counts[3]  # of mapped blocks
        block = np.empty(2**31, np.uint8)  # larger than any free one, and never touched
        return mallinfo().counts[3] > before and block.size > 0

    with keep_freed_memory(Backend("cpu")):
        assert not maps_a_large_block()
    assert maps_a_large_block()
    with keep_freed_memory(Backend("gpu")):
        assert maps_a_large_block()
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    with keep_freed_memory(Backend("cpu")):
        assert maps_a_large_block()
