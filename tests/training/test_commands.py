"""Signals, damage, extension and other writers. All share the compiled steps of `tiny_run`."""

import itertools
import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint import v1 as orbax

import jaxsocial
from jaxsocial import UserError
from jaxsocial.config import fields
from jaxsocial.runs import checkpoints
from jaxsocial.runs import run as run_module
from jaxsocial.runs.checkpoints import Checkpoints
from jaxsocial.runs.run import Run
from jaxsocial.runtime.paths import fetched, locked
from jaxsocial.training import commands
from jaxsocial.training.compile import make_mesh_fns
from jaxsocial.training.constants import make_run_params
from tests.training.test_loop import with_step
from tests.training.tiny import TINY, assert_same_run, checkpoint, config_of, kept, lines


@pytest.fixture
def train(compiled, clips, monkeypatch):
    """`jaxsocial.train`, which does what `at[N]` says after its Nth step."""

    def train(out, *changes, at=None, **options):
        def after(count, state, report):
            (at or {}).get(count, lambda: None)()
            return state, report

        monkeypatch.setattr(commands, "compile_training", lambda *_: with_step(compiled, after))
        return jaxsocial.train("msgrm/demo", TINY, *changes, data=clips.path, out=out, **options)

    return train


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


@contextmanager
def handler_of(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def terminate():
    signal.raise_signal(signal.SIGTERM)


def damage(run, step):
    file = max((run / f"checkpoints/{step}").rglob("d/*"), key=lambda file: file.stat().st_size)
    file.write_bytes(file.read_bytes()[:-1])


def test_signals_save_and_change_nothing(train, tiny_run, tmp_path):
    heard = []
    with handler_of(signal.SIGTERM, lambda *_: heard.append(kept(tmp_path)["latest"])):
        for steps in (3, 2, 4):  # before any checkpoint, on one, and after one
            with pytest.raises(SystemExit, match="143"):
                train(tmp_path, at={steps: terminate})
    assert heard == [3, 5, 9] and kept(tmp_path)["best"] == 5
    with handler_of(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        train(tmp_path, at={2: lambda: signal.raise_signal(signal.SIGINT)})
    assert kept(tmp_path)["latest"] == 11
    with ThreadPoolExecutor() as thread:  # where no handler can be set
        thread.submit(train, tmp_path).result()
    assert_same_run(tmp_path, tiny_run)


def test_a_damaged_newest_checkpoint_is_trained_again(train, run, tiny_run, logged):
    damage(run, 20)
    train(run)
    assert "20 is damaged" in logged.text and "Falling back to step 15" in logged.text
    assert_same_run(run, tiny_run)


def test_before_a_damaged_first_checkpoint_comes_the_start(train, tiny_run, tmp_path, logged):
    with pytest.raises(SystemExit):
        train(tmp_path, at={3: terminate})
    damage(tmp_path, 3)
    train(tmp_path)
    assert "Falling back to step 0" in logged.text
    assert_same_run(tmp_path, tiny_run)


def test_a_damaged_best_gives_way_to_the_next_best(run, logged):
    best, merits = kept(run)["best"], kept(run)["merits"]
    damage(run, best)
    others = [int(step) for step in merits if int(step) != best]
    step = Checkpoints(Run(run)).best
    assert step == max(others, key=lambda step: (merits[str(step)], step))
    assert f"{best} is damaged" in logged.text
    for step in others:
        damage(run, step)
    with pytest.raises(UserError, match="no other checkpoint is intact"):
        jaxsocial.evaluate(run)


def test_more_steps_on_a_cosine_move_the_weights(train, run, tiny_run):
    assert train(run, "train.steps=25")["step"] == 25
    before, after = (checkpoint(path)["params"]["head"]["kernel"] for path in (tiny_run, run))
    assert np.abs(after - before).max() > 1e-4
    assert (run / "result_at_step_20.json").read_text() == (tiny_run / "result.json").read_text()
    assert lines(run)[: len(lines(tiny_run))] == lines(tiny_run)
    with pytest.raises(UserError, match=r"train\.steps was 25 and is now 22"):
        train(run, "train.steps=22")
    with pytest.raises(UserError, match=r"Cannot resume \S+ seed was 0 and is now 1\. "):
        train(run, "train.steps=30", "seed=1")
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(": 25", ": 26"))
    with pytest.raises(UserError, match="was edited"):
        Run(run)


@pytest.mark.parametrize(("schedule", "ends"), [("cosine", 300), ("constant", 20), ("step", 20)])
def test_only_a_cosine_stretches_over_added_steps(schedule, ends):
    config = config_of({"train.steps": 300, "train.schedule": schedule})
    assert make_run_params(config, 100, {}, planned=20).bounds.tolist() == [0, ends]


def files_of(run):
    return {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


def test_a_run_that_lost_its_list_of_checkpoints_finds_them_again(train, run, tiny_run):
    (run / "checkpoints/kept.json").unlink()
    before = files_of(run)
    with pytest.raises(UserError, match="Cannot resume"):
        train(run, "seed=1")
    assert files_of(run) == before
    assert train(run) == Run(tiny_run).result
    assert before.items() <= files_of(run).items()
    assert all(kept(run)[key] == kept(tiny_run)[key] for key in ("best", "merits", "checksums"))


@pytest.mark.parametrize("lost", ["checkpoints", "checkpoints/[0-9]*"])
@pytest.mark.parametrize("change", ["seed=0", "seed=1", "train.steps=30"])
def test_a_result_outlasts_its_checkpoints(train, run, lost, change):
    for folder in run.glob(lost):
        shutil.rmtree(folder)
    before = files_of(run)
    with pytest.raises(UserError, match=r"no (other )?checkpoint|Cannot resume"):
        train(run, change)
    assert files_of(run) == before


def test_overwriting_removes_only_what_jaxsocial_wrote(train, run):
    written = [Path(file) for file in jaxsocial.report(run)["files"]]
    folders = ("", "checkpoints", "tensorboard", "report", "code")
    mine = [run / folder / "notes.py" for folder in folders]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    train(run, "seed=1", overwrite=True)
    assert all(file.exists() for file in mine) and not any(file.exists() for file in written)


def test_a_path_is_no_pattern(train, tiny_run, tmp_path):
    out = tmp_path / "[2027] study*?" / "run"
    with pytest.raises(SystemExit):
        train(out, at={7: terminate})
    train(out)
    assert_same_run(out, tiny_run)


def test_checkpoints_that_a_release_left_unmerged_are_read(run, tmp_path):
    tree, step = checkpoint(run), kept(run)["latest"]
    orbax.save(tmp_path / "[a]" / "saved", tree)  # as it saved, and where that went wrong
    shutil.rmtree(run / f"checkpoints/{step}")
    shutil.copytree(tmp_path / "[a]" / "saved", run / f"checkpoints/{step}")
    np.testing.assert_equal(Checkpoints(Run(run)).load_weights(step).params, tree["params"])


def test_a_save_that_cannot_be_read_back_fails(train, tmp_path, monkeypatch):
    def lossy(folder, tree, save=checkpoints._save_alone):
        save(folder, tree)
        (folder / "manifest.ocdbt").unlink()

    monkeypatch.setattr(checkpoints, "_save_alone", lossy)
    with pytest.raises(UserError, match="cannot be read back"):
        train(tmp_path)
    assert not Run(tmp_path).has_trained


def test_a_checkpoint_of_other_optimisers_keeps_all_else(compiled, run):
    config = config_of({"train.optimizers.head": "sgd"})
    fns = replace(compiled.fns, config=config)
    shapes = make_mesh_fns(fns, "device", compiled.feed.loader.records).state_shapes
    state = Checkpoints(Run(run)).load(20, shapes).state
    same = Checkpoints(Run(run)).load(20, compiled.mesh_fns.state_shapes).state
    np.testing.assert_equal(state._replace(optimizer=None), same._replace(optimizer=None))
    assert not any(leaf.any() for leaf in jax.tree.leaves(state.optimizer))


@pytest.mark.parametrize("how", ["create", "overwrite", "extend"])
def test_beginning_can_be_cut_off_at_any_write(how, compiled, clips, run, tmp_path, monkeypatch):
    config = Run(run).config
    changed = {"extend": {"train.steps": 30}, "overwrite": {"seed": 1}}.get(how, {})
    arguments = (fields.replace(config, changed), clips, compiled.fns.spec)

    def cut(real):
        def write(path, *content):
            if next(writes) == last:
                path.with_name(path.name + ".partial").touch() if content else None
                raise KeyboardInterrupt
            real(path, *content)

        return write

    for last in itertools.count():
        out, writes = tmp_path / str(last), iter(range(99))
        out.mkdir() if how == "create" else shutil.copytree(run, out)
        was_cut = True
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(run_module, "write_whole", cut(run_module.write_whole))
            patch.setattr(run_module, "remove", cut(run_module.remove))
            Run.begin(out, *arguments, how == "overwrite")
            was_cut = False
        again = Run.begin(out, *arguments, how == "overwrite")
        assert (again.config, again.result) == (arguments[0], None)
        assert (again.has_trained, again.planned.train.steps) == (how == "extend", 20)
        assert len(again.splits(clips)["train"])
        if not was_cut:
            break
    assert last >= 4


def test_a_requeued_job_overwrites_once(train, run, monkeypatch):
    for job, reached in (("7", 2), ("7", 4), ("8", 2)):
        monkeypatch.setenv("JAXSOCIAL_JOB", job)
        with pytest.raises(SystemExit):
            train(run, overwrite=True, at={2: terminate})
        assert kept(run)["latest"] == reached


def test_a_second_writer_is_refused_before_it_overwrites(train, run, tiny_run):
    with locked(run), pytest.raises(UserError, match="in use by another"):
        train(run, overwrite=True)
    assert_same_run(run, tiny_run)


def test_a_newer_run_is_left_alone(train, tmp_path):
    (tmp_path / "jaxsocial_run.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        train(tmp_path)
    assert os.listdir(tmp_path) == ["jaxsocial_run.json"]


def test_a_write_that_the_system_refuses_spares_the_last_checkpoint(train, tiny_run, tmp_path):
    with pytest.raises(SystemExit):
        train(tmp_path, at={6: terminate})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = checkpoint(tmp_path)["resume"].nbytes - 1  # Orbax never splits an array among files
    small = {1: lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))}
    try:
        with pytest.raises(UserError, match=r"Cannot write to .*File too large.*intact"):
            train(tmp_path, at=small)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["5", "6", "kept.json"]
    train(tmp_path)
    assert_same_run(tmp_path, tiny_run)


def test_an_allocation_that_fails_gets_the_mend(train, tmp_path):
    with pytest.raises(UserError, match=r"batch of 17 does not fit.*train\.accumulate=2"):
        train(tmp_path, at={1: lambda: jnp.zeros(1 << 50).block_until_ready()})


def test_a_run_in_a_bucket_resumes_and_evaluates(train, tiny_run, bucket):
    with pytest.raises(SystemExit):
        train("gs://mock/a/run", at={7: terminate})
    result = train("gs://mock/a/run")
    with fetched(bucket / "a/run") as local:
        assert_same_run(local, tiny_run)
        assert len(list((local / "tensorboard").iterdir())) == 1
        assert sorted(os.listdir(local)) == sorted(os.listdir(tiny_run))
    assert jaxsocial.evaluate("gs://mock/a/run")["metrics"] == pytest.approx(result["metrics"])
    assert jaxsocial.inspect("gs://mock/a/run")["path"] == "gs://mock/a/run"
