"""`train.patience`. The model overfits its few records, so the validation loss soon rises."""

import numpy as np
import pytest

from jaxsocial import UserError
from jaxsocial.training.stopping import EarlyStopping
from tests.training.tiny import assert_close, assert_same_run, checkpoint, kept, lines

OVERFIT = {
    "data.validation": 0.3,
    "train": {"steps": 40, "checkpoint_every": 3, "best_by": "loss", "learning_rate": 0.03},
}


def stopping_step(validations, patience):
    """The first step at which the lowest loss so far lies `patience` validations back."""
    losses = [line["loss"] for line in validations]
    for index, line in enumerate(validations):
        if index - np.argmin(losses[: index + 1]) >= patience:
            return line["step"]
    return validations[-1]["step"]


def test_each_run_of_a_sweep_stops_by_itself(plain, tmp_path):
    out = tmp_path / "sweep"
    rows = plain.sweep(OVERFIT, grid=["train.patience=null,1,3"], out=out)["rows"]
    full, *stopped = (out / row["members"][0]["run"] for row in rows)
    for patience, run in zip((1, 3), stopped, strict=True):
        step = stopping_step(lines(full, "validation"), patience)
        assert (kept(run)["latest"], kept(run)["best"]) == (step, step - 3 * patience)
        assert lines(run) == [line for line in lines(full) if line["step"] <= step]
        assert step < 40 == kept(full)["latest"]

    alone = plain.train(OVERFIT, "train.patience=1", out=tmp_path / "alone")
    assert_close(alone["metrics"], rows[1]["members"][0]["metrics"])
    assert_close(checkpoint(tmp_path / "alone")["params"], checkpoint(stopped[0])["params"])


def test_a_resumed_run_stops_at_the_same_step(plain, tmp_path, logged):
    settings, run = (OVERFIT, "train.patience=3"), tmp_path / "run"
    last = plain.train(*settings, out=tmp_path / "unbroken")["step"]
    assert f"Stopping early at step {last}, with train.patience=3" in logged.text
    for step in (last - 3, last):  # with some of the patience used up, and with all of it

        def crash(event, step=step):
            if (event.split, event.step) == ("validation", step):
                raise InterruptedError

        with pytest.raises(InterruptedError):
            plain.train(*settings, out=run, callbacks=[crash])
        assert kept(run)["latest"] == step
    plain.train(*settings, out=run)
    assert_same_run(run, tmp_path / "unbroken")
    assert plain.train(*settings, "train.steps=80", out=run)["step"] == last


def test_a_short_run_validates_every_epoch(plain, tmp_path, logged):
    settings = "train.patience=2", "train.checkpoint_every=1000", "train.batch_size=9"
    result = plain.train(OVERFIT, *settings, out=tmp_path / "run")
    assert "Validating every epoch (2 steps)" in logged.text and result["step"] < 40
    steps = [line["step"] for line in lines(tmp_path / "run", "validation")]
    assert steps == list(range(2, result["step"] + 1, 2))


def test_only_the_last_stage_counts_and_a_tie_is_no_improvement():
    stopping, stops = EarlyStopping(2, "map", first_step=3), []
    for step, value in enumerate([0.9, 0.1, 0.1, 0.2, 0.1, 0.3, 0.3, 0.2], start=1):
        stopping.update(step, {"map": value, "loss": 1.0})
        stops.append(stopping.should_stop)
    assert stops == [False] * 7 + [True]


def test_patience_without_validation_data_is_refused(plain, tmp_path):
    with pytest.raises(UserError, match="patience needs labelled validation clips"):
        plain.train("train.patience=2", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
