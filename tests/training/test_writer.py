"""Callbacks."""

import threading

import pytest

from jaxsocial import UserError
from jaxsocial.runs.run import Run
from tests.training.tiny import assert_same_run, lines

SETTINGS = "data.validation=0.3", "train.checkpoint_every=3"


def assert_events_are_the_log_and_the_result(events, run):
    *logged, last = events
    assert [{"step": e.step, "split": e.split, **e.metrics} for e in logged] == lines(run)
    assert [e.split for e in logged] == ["train", "validation", "train", "train", "validation"]
    assert [event.final for event in events] == [False] * 5 + [True]
    assert (last.step, last.split, last.metrics) == (6, "test", Run(run).result["metrics"])
    assert all((event.run, event.config) == (run, Run(run).config) for event in events)


def test_callbacks_get_every_line_and_the_result_in_the_callers_thread(plain, tmp_path):
    events, threads = [], set()
    callbacks = [events.append, lambda _: threads.add(threading.current_thread())]
    for _ in range(2):  # a finished run has no further events
        plain.train(*SETTINGS, out=tmp_path / "run", callbacks=callbacks)
    assert_events_are_the_log_and_the_result(events, tmp_path / "run")
    assert threads == {threading.current_thread()}


def test_a_sweep_tells_its_runs_apart(plain, tmp_path):
    events, out = [], tmp_path / "sweep"
    [row] = plain.sweep(*SETTINGS, grid=["seed=0,1,2"], out=out, callbacks=[events.append])["rows"]
    assert len(events) == 3 * 6
    for run in (out / member["run"] for member in row["members"]):
        assert_events_are_the_log_and_the_result([e for e in events if e.run == run], run)


def test_an_exception_reaches_the_caller_and_the_run_resumes(plain, tmp_path):
    plain.train(*SETTINGS, out=tmp_path / "unbroken")
    for step, final in ((2, False), (4, False), (6, True)):

        def fail(event, at=(step, final)):
            if (event.step, event.final) == at:
                raise ConnectionError("The tracker is down.")

        with pytest.raises(ConnectionError, match="tracker is down"):
            plain.train(*SETTINGS, out=tmp_path / "run", callbacks=[fail])
        assert (Run(tmp_path / "run").result is not None) == final
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("callbacks", [print, ["print"], iter([print])])
def test_anything_but_a_list_of_functions_is_refused(plain, tmp_path, callbacks):
    for command, options in ((plain.train, {}), (plain.sweep, {"grid": ["seed=0"]})):
        with pytest.raises(UserError, match="must be a list of functions"):
            command(out=tmp_path / "out", callbacks=callbacks, **options)
    assert not (tmp_path / "out").exists()
