"""The launchers, with stand-ins for Slurm and gcloud that run what they are given on this host."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jaxsocial.sources.prepare import prepare

ROOT = Path(__file__).parents[2]
WORDS = [
    "a  b",
    "it's",
    '"q"',
    "$HOME",
    "$(touch x)",
    "`id`",
    "中文 =é",
    "",
    "*",
    "a\nb\\",
    "&;~",
    "--",
]

# It records its call. With the word `wait` it saves on SIGTERM; with `fail`, process 1 fails.
PROGRAM = """
import json, os, signal, sys, time
variables = {k[10:]: v for k, v in os.environ.items() if k.startswith("JAXSOCIAL_")}
name = os.path.join(os.environ["HOME"], variables["PROCESS"])
def save(*_):
    time.sleep(0.2)
    open(name + ".saved", "w").close()
    sys.exit(143)
signal.signal(signal.SIGTERM, signal.SIG_IGN if "deaf" in sys.argv else save)
with open(name + ".tmp", "w") as file:
    json.dump({"words": sys.argv[1:], "pid": os.getpid(), **variables}, file)
os.rename(name + ".tmp", name + ".json")
print("result", variables["PROCESS"])
if "fail" in sys.argv and variables["PROCESS"] == "1":
    while not os.path.exists(name[:-1] + "0.json"):
        time.sleep(0.01)
    sys.exit(7)
time.sleep(60 * ("wait" in sys.argv))
"""
STAND_INS = {
    "sbatch": 'printf "%s\\n" "$@" > ~/sbatch; cat > ~/job',
    "srun": """
        while [[ $1 == --* ]]; do
            [[ $1 == --export=* ]] && SLURM_EXPORT_ENV=${1#*=}
            shift
        done
        [[ ${SLURM_EXPORT_ENV:-ALL} == ALL ]] || unset "${!JAXSOCIAL_@}"
        echo "${SRUN_CPUS_PER_TASK-all}" > ~/cores
        for ((i = 0; i < SLURM_NTASKS; i++)); do
            SLURM_PROCID=$i SLURM_LOCALID=$i "$@" &
            pids+=($!)
        done
        for pid in "${pids[@]}"; do wait "$pid" || status=$?; done
        exit "${status:-0}"
    """,
    "scontrol": '[[ $1 == show ]] && printf "first\\nsecond\\n" || echo "$@" >> ~/scontrol',
    "scancel": """echo "$@" > ~/scancel; kill $(sed 's/.*"pid": \\([0-9]*\\).*/\\1/' ~/*.json)""",
    "squeue": 'echo "$STATE"',
    # It takes only the flags that gcloud's reference lists. A worker has a home of its own.
    "gcloud": """
        [[ "$1 $2 $3 $5" == "compute tpus tpu-vm pod" ]] || exit 9
        for flag in "${@:6}"; do
            case $4$flag in
            ssh--zone=z | ssh--project=p | describe--zone=z | describe--project=p) ;;
            'describe--format=value(networkEndpoints[].ipAddress)') echo 'first;second' ;;
            ssh--worker=all) workers='0 1' ;;
            ssh--worker=*) workers=${flag#*=} ;;
            ssh--command=*) line=${flag#*=} ;;
            *) exit 9 ;;
            esac
        done
        for worker in $workers; do
            mkdir -p "$RECORDS/worker$worker" && cd "$RECORDS/worker$worker" || exit 9
            env -i HOME="$PWD" PATH="$PATH" RECORDS="$RECORDS" sh -c "$line" || exit
        done
    """,
}
STAND_INS["jaxsocial"] = f'HOME=$RECORDS exec "{sys.executable}" -S "$RECORDS/program.py" "$@"'


class Host:
    def __init__(self, home):
        self.home = home
        (home / "bin").mkdir()
        (home / "program.py").write_text(PROGRAM)
        for name, text in STAND_INS.items():
            (home / "bin" / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
            (home / "bin" / name).chmod(0o755)
        path = f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self.env = os.environ | {"PATH": path, "HOME": str(home), "RECORDS": str(home)}

    def start(self, *line, **env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(line, env=self.env | env, cwd=self.home, **pipes)

    def run(self, *line, **env):
        process = self.start(*line, **env)
        return *process.communicate(timeout=100), process.returncode

    def calls(self, count=2):
        """Those of the program, once there are `count`."""
        deadline = time.monotonic() + 60
        while len(files := sorted(self.home.glob("*.json"))) < count:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return [json.loads(file.read_text()) for file in files]

    def saved(self):
        return sorted(file.stem for file in self.home.glob("*.saved"))


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


LOCAL = [ROOT / "launch/local.sh"]
TPU = [ROOT / "launch/tpu.sh", "--name", "pod", "--zone=z", "--project", "p"]
SLURM = [ROOT / "launch/slurm.sh", "--gpus", "2"]
JOB = {"SLURM_JOB_ID": "10042", "SLURM_NTASKS": "2", "SLURM_JOB_NODELIST": "n", "STATE": "RUNNING"}
each = pytest.mark.parametrize("launcher", [LOCAL, TPU, SLURM], ids=["local", "tpu", "slurm"])
attached = pytest.mark.parametrize("launcher", [LOCAL, TPU], ids=["local", "tpu"])


@each
@pytest.mark.parametrize("dry", [False, True])
def test_arguments_arrive_as_typed_and_a_dry_run_prints_what_would_run(host, launcher, dry):
    out, _, status = host.run(*launcher, *["--dry-run"] * dry, "--", "train", *WORDS, LC_ALL="C")
    if dry:
        assert not host.calls(0) and not (host.home / "job").exists()
        status += host.run("sh", "-c", out)[2]
    if launcher is SLURM:
        status += host.run("bash", "job", **JOB)[2]
    assert status == 0 and not (host.home / "x").exists()
    calls = host.calls()
    assert [call["words"] for call in calls] == [["train", *WORDS]] * 2
    assert [(call["PROCESS"], call["PROCESSES"]) for call in calls] == [("0", "2"), ("1", "2")]
    (coordinator,) = {call["COORDINATOR"] for call in calls}
    assert coordinator.startswith("auto" if launcher is TPU else ("127.0.0.1:", "first:20042"))
    devices = [call.get("LOCAL_DEVICES") for call in calls]
    assert devices == ([None, None] if launcher is TPU else ["0", "1"])


@each
def test_help_and_mistakes(host, launcher):
    out, _, status = host.run(launcher[0], "--help")
    assert status == 0 and "--dry-run" in out and "pipefail" not in out
    for wrong in (
        ["train"],
        ["--"],
        ["--", "demo"],
        ["--gpus=$(id)", "--", "train"],
        ["--program"],
    ):
        out, error, status = host.run(*launcher, *wrong)
        assert (out, status) == ("", 2) and error.startswith("Error: ")


@attached
def test_a_signal_lets_every_process_save(host, launcher):
    process = host.start(*launcher, "--", "train", "wait")
    host.calls()
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=50)
    assert process.returncode == 143 and host.saved() == ["0", "1"]
    assert not list(host.home.glob("worker*/.jaxsocial*"))


@attached
def test_a_failure_stops_the_rest_and_gives_its_status(host, launcher):
    assert host.run(*launcher, "--", "sweep", "wait", "fail")[2] == 7
    assert host.saved() == ["0"]


def test_a_process_that_ignores_the_signal_is_killed(host):
    assert host.run(*LOCAL, "--grace=1", "--", "train", "wait", "fail", "deaf")[2] == 7
    with pytest.raises(ProcessLookupError):
        os.kill(host.calls()[0]["pid"], 0)


def test_local_divides_gpus_and_prints_one_result(host):
    assert host.run(*LOCAL, "--processes=3", "--gpus=2", "--", "evaluate")[0] == "result 0\n"
    assert [call["LOCAL_DEVICES"] for call in host.calls(3)] == ["0,1", "2,3", "4,5"]


def test_tpu_workers_prepare_on_their_own(host):
    assert host.run(*TPU, "--", "prepare")[2] == 0
    assert [call.get("COORDINATOR") for call in host.calls()] == [None, None]
    assert "every worker" in host.run(*TPU, "--program=absent", "--", "prepare")[1]


@pytest.mark.parametrize(
    ("cause", "env", "requeued"),
    [
        ("time limit", {}, True),
        ("preemption", {}, True),
        ("preemption", {"STATE": "COMPLETING"}, False),  # as after scancel
        ("time limit", {"SLURM_RESTART_COUNT": "100"}, False),
    ],
)
def test_slurm_requeues_a_job_that_has_saved(host, cause, env, requeued):
    host.run(*SLURM, "--array=4", "--time=1:00:00", "--", "prepare", "wait")
    flags = set((host.home / "sbatch").read_text().split())
    assert {"--array=0-3", "--requeue", "--signal=B:USR1@180", "--time=1:00:00"} <= flags
    array = {"SLURM_ARRAY_JOB_ID": "10042", "SLURM_ARRAY_TASK_ID": "3"}
    job = host.start("bash", "job", **JOB | array | env)
    calls = host.calls()
    assert [(call["PROCESS"], call["PROCESSES"]) for call in calls] == [("6", "8"), ("7", "8")]
    job.send_signal(signal.SIGUSR1 if cause == "time limit" else signal.SIGTERM)
    for call in calls if cause == "preemption" else []:
        os.kill(call["pid"], signal.SIGTERM)
    job.communicate(timeout=50)
    assert job.returncode == 143 and host.saved() == ["6", "7"]
    asked = [file.read_text() for file in host.home.glob("scontrol")]
    assert asked == ["requeue 10042_3\n"] * requeued


def test_slurm_takes_typed_gpus_and_every_form_of_sbatchs_options(host):
    options = "--exclusive --gpus h100:8 -p gpu --mem 0 --exclusive=user -N2 --contiguous"
    assert host.run(SLURM[0], *options.split(), "--", "train")[2] == 0
    flags = (host.home / "sbatch").read_text().split()
    assert "--ntasks-per-node=8" in flags
    passed = "--gpus-per-node=h100:8 --exclusive -p gpu --mem=0 --exclusive=user -N2 --contiguous"
    assert flags[-8:] == passed.split()
    for wrong in (["--gpus"], ["--gpus", "h100"], ["--gpus", "h100:"], ["--nodes", "--exclusive"]):
        assert host.run(SLURM[0], *wrong, "--", "train")[2] == 2


@pytest.mark.parametrize(("env", "cores"), [({}, "all"), ({"SLURM_CPUS_PER_TASK": "8"}, "8")])
def test_slurm_tasks_get_the_jobs_cores_and_variables_under_export_none(host, env, cores):
    host.run(*SLURM, "--export=NONE", "--", "train")
    assert host.run("bash", "job", **JOB | env, SLURM_EXPORT_ENV="NONE")[2] == 0
    assert [call.get("COORDINATOR") for call in host.calls()] == ["first:20042"] * 2
    assert (host.home / "cores").read_text().strip() == cores


def test_slurm_does_not_requeue_a_failure(host):
    host.run(*SLURM, "--", "train", "fail")
    assert host.run("bash", "job", **JOB)[2] == 7 and not (host.home / "scontrol").exists()


def test_local_prepares_a_dataset_with_real_processes(host):
    program = host.home / "bin" / "jaxsocial"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m jaxsocial "$@"')
    line = ["prepare", "synthetic", "clips=30", "--out", "my 数据", "--json"]
    out, error, status = host.run(*LOCAL, "--cpu=1", "--", *line, PYTHONPATH=str(ROOT))
    assert status == 0, error
    alone = prepare("synthetic", None, host.home / "alone", {"clips": 30})
    assert json.loads(out)["fingerprint"] == alone["fingerprint"]


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck(host):
    subprocess.run(["shellcheck", "-x", *ROOT.glob("launch/*.sh")], cwd=ROOT, check=True)
    host.run(*SLURM, "--", "train")
    subprocess.run(["shellcheck", "--exclude=SC2016", host.home / "job"], check=True)
