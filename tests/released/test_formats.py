"""Each archive holds a synthetic dataset, a run and its scores, as a release wrote them."""

import json
import shutil
from pathlib import Path

import pytest

import jaxsocial


@pytest.mark.parametrize("archive", ["version1.tar.gz", "version2.tar.gz"])
def test_a_released_run_gives_the_scores_that_it_gave_then(archive, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(archive), tmp_path, filter="data")
    then = json.loads((tmp_path / "scores.json").read_text())
    now = jaxsocial.evaluate(tmp_path / "run", data=tmp_path / "dataset", split="all")
    assert now["metrics"] == pytest.approx(then["metrics"], abs=1e-5)
    for got, want in zip(now["predictions"], then["predictions"], strict=True):
        assert got["input"] == want["input"]
        assert got["scores"] == pytest.approx(want["scores"], abs=1e-5)
