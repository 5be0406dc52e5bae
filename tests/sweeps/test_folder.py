"""Sweeps that are there already: of the first release, of a later one, in use, or in a bucket."""

import json
import shutil
from pathlib import Path

import pytest

import jaxsocial
from jaxsocial import UserError
from jaxsocial.runtime.paths import copy_files, locked
from tests.training.tiny import kept, lines

SEEDS = {"seed": [0, 1]}


def comparable(member):
    """Version 1 defined balanced accuracy otherwise."""
    return member | {
        key: {name: value for name, value in member[key].items() if name != "balanced_accuracy"}
        for key in ("metrics", "validation")
    }


@pytest.fixture
def released(tmp_path):
    """Version 1's sweep of two seeds, the second stopped halfway, and how version 1 ended it."""
    shutil.unpack_archive(Path(__file__).with_name("version1.tar.gz"), tmp_path, filter="data")
    then = json.loads((tmp_path / "then.json").read_text())

    def sweep(out=tmp_path / "sweep", **options):
        data = tmp_path / "dataset"
        return jaxsocial.sweep("msgrm/demo", *then["settings"], data=data, out=out, **options)

    return sweep, list(map(comparable, then["results"]["rows"][0]["members"]))


def test_a_released_sweep_goes_on_where_it_was(released, bucket, tmp_path, logged):
    sweep, members = released
    copy_files(tmp_path / "sweep", bucket / "sweep")
    [row] = sweep("gs://mock/sweep", grid=SEEDS)["rows"]
    assert "1 done already, 1 to train" in logged.text and "Training: 5/5" in logged.text
    first, second = map(comparable, row["members"])
    assert first == members[0] and second["run"] == members[1]["run"]
    assert second["metrics"] == pytest.approx(members[1]["metrics"], abs=1e-5)
    assert jaxsocial.inspect("gs://mock/sweep")["finished"] == 2


def test_a_released_run_is_extended_once_it_is_copied_out(released, tmp_path):
    member = tmp_path / "sweep" / released[1][0]["run"]
    before, out = lines(member), shutil.copytree(member, tmp_path / "run")

    def extend(run):
        config, data = run / "config.yaml", tmp_path / "dataset"
        return jaxsocial.train(config, "train.steps=15", data=data, out=run)

    with pytest.raises(UserError, match="belongs to the sweep"):
        extend(member)
    assert extend(out)["step"] == kept(out)["latest"] == 15
    assert lines(out)[: len(before)] == before and len(lines(out)) == len(before) + 2


def test_a_sweep_in_use_is_refused_with_its_runs(released, tmp_path):
    sweep, members = released
    run = tmp_path / "sweep" / members[1]["run"]
    with locked(tmp_path / "sweep"):
        with pytest.raises(UserError, match="sweep is in use"):
            sweep(grid=SEEDS)
        with pytest.raises(UserError, match="sweep is in use"):
            jaxsocial.train(run / "config.yaml", data=tmp_path / "dataset", out=run)


def test_a_newer_sweep_is_left_alone(released, tmp_path):
    (tmp_path / "sweep/jaxsocial_sweep.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        released[0](grid=SEEDS)
