import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxsocial import api, cli
from tests.data.ragged import save_clips
from tests.training.tiny import TINY

MAIN = "from jaxsocial.cli import main; main()"
SETTINGS = [f"{key}={value}" for key, value in TINY.items()]


def in_new_process(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | environment}
    return subprocess.run(command, capture_output=True, text=True, check=True, **options)


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs the command line in this process, and gives its status, stdout and stderr."""

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["jaxsocial", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capfd.readouterr()

    return run


def test_help_imports_no_jax():
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    done = in_new_process(code + MAIN, "--help")
    assert "predict" in done.stdout and "typer" in done.stderr.split()
    assert not {"jax", "numpy"} & set(done.stderr.split())


COUNTING = """
import atexit, collections, json, pathlib, sys, jax
from jaxsocial.cli import main
events, report = collections.Counter(), pathlib.Path(sys.argv.pop())
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
atexit.register(lambda: report.write_text(json.dumps({**events, "modules": list(sys.modules)})))
main()
"""


def test_a_second_run_compiles_nothing_and_prints_only_its_own(tiny_run, clips, tmp_path):
    arguments = ["train", "msgrm/demo", "--data", clips.path, "--out", tmp_path / "run", "--json"]
    traced = ["seed=1", "train.learning_rate=0.02", "train.steps=6", "data.fold=g1"]
    done = in_new_process(COUNTING, *arguments, *SETTINGS, *traced, tmp_path / "events.json")
    events = json.loads((tmp_path / "events.json").read_text())
    assert events["cache_hits"] == events["compile_requests_use_cache"] >= 4
    assert "cache_misses" not in events
    assert not {"tensorflow_datasets", "grain", "av"} & set(events["modules"])
    result = json.loads(done.stdout)
    assert result["step"] == 6 and result["examples_per_second"] > 0
    assert 0 <= result["metrics"]["act/accuracy"] <= 1
    assert {line.split(":")[0] for line in done.stderr.splitlines()} == {
        "Loading clips",
        "Training",
    }


def test_the_demo_beats_its_graph_free_baseline(tmp_path):
    done = in_new_process(MAIN, "demo", "--out", tmp_path, "--json", JAX_NUM_CPU_DEVICES="1")
    result = json.loads(done.stdout)
    assert result["step"] > 0
    assert result["metrics"]["accuracy"] > 0.9 and result["baseline"]["accuracy"] < 0.4
    [drawn] = api.predict(tmp_path / "msgrm", tmp_path / "clip.npz", render=tmp_path)["predictions"]
    assert max(drawn["scores"].values()) > 0.9 and len(drawn["files"]) == 2
    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert "<figcaption>Graph<" in page and "<figcaption>Attention<" in page


def test_results_as_json_and_as_text(command, tiny_run, clips):
    status, out, _ = command("inspect", clips.path, "--json")
    assert status == 0 and json.loads(out)["splits"] == {"train": 36, "validation": 12, "test": 12}
    assert json.loads(out)["labels"]["mood"] == ["a", "b"]
    assert json.loads(command("inspect", tiny_run, "--json")[1])["finished"]
    status, out, _ = command("evaluate", tiny_run, "--split", "validation")
    assert status == 0 and "  mood/f1_micro: " in out and "clip" not in out


def test_undefined_metrics_and_a_run_with_nothing_held_out_are_said_so(command, monkeypatch):
    line = ["train", "msgrm/demo", "--data", "data", "--out", "run"]
    result = {"step": 3, "split": "test", "metrics": {"accuracy": 1.0, "map": None}}
    monkeypatch.setattr(api, "train", lambda *arguments, **options: result)
    assert command(*line)[1].endswith("metrics:\n  accuracy: 1.0\n  map: undefined\n")
    assert json.loads(command(*line, "--json")[1]) == result
    monkeypatch.setattr(api, "demo", lambda out: result | {"baseline": result["metrics"]})
    assert command("demo")[1].split()[-3:] == ["map", "undefined", "undefined"]
    result |= {"split": None, "metrics": {}}
    assert command(*line)[1].startswith("step: 3\nmetrics: none, as nothing was held out")


def test_predictions_as_json(command, tiny_run, clips, tmp_path):
    status, out, _ = command(
        "predict", tiny_run, save_clips(tmp_path / "a.npz", [clips[5]]), "--json"
    )
    [prediction] = json.loads(out)["predictions"]
    assert status == 0 and "a.npz" in prediction["input"]
    assert sum(prediction["scores"][f"act/{label}"] for label in "xyz") == pytest.approx(1)


TRAIN = "train msgrm/demo --data {data} --out {tmp}/new"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (TRAIN + " train.learning_rat=1", "Did you mean 'train.learning_rate'"),
        (TRAIN + " train.batch_size=0", "'train.batch_size' must be from 1"),
        (TRAIN + " train.optimizers=adam", "train.optimizers.NAME=adam"),
        (TRAIN + " train.epochs=1e12", "fewer epochs"),
        (TRAIN + " seed", "key=value"),
        (TRAIN + " data.fold=g77", "Did you mean 'g7'"),
        (TRAIN + " data.labels=moods", "Did you mean 'mood'"),
        (TRAIN + " model.windows=2 model.strides=3", "model.strides"),
        (TRAIN.replace("demo", "dem"), "Did you mean 'msgrm/demo'"),
        (TRAIN.replace("{data}", "{run}"), "is not a jaxsocial dataset"),
        (TRAIN.replace("{tmp}", "{data}/index.npz"), "index.npz"),
        (TRAIN.replace("{tmp}/new", "{run}"), "Cannot resume"),
        ("evaluate {data}", "is not a jaxsocial run"),
        ("evaluate {run} --split tes", "Did you mean 'test'"),
        ("evaluate {run} --data {tmp}/none", "does not exist"),
        ("predict {run} {tmp}/none.mp4", "does not exist"),
        ("predict {run} {data}/index.npz", "index.npz"),
        ("predict {run} {data}/index.npz --segment 2", "holds whole clips"),
        ("predict {run} {data}/index.npz --render gs://b/page", "local path"),
        ("export {run} --out {tmp}/new --people 3", "--people"),
        ("prepare synthetic --out {data}", "--overwrite"),
        ("inspect {tmp}/none", "none"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(command, tiny_run, clips, tmp_path, line, message):
    words = [word.format(data=clips.path, run=tiny_run, tmp=tmp_path) for word in line.split()]
    status, out, err = command(*words, "--json")
    assert (status, out) == (2, "") and err.startswith("Error: ") and err.count("\n") == 1
    assert message in err and not (tmp_path / "new").exists()
