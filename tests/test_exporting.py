"""What `export` may replace. The exported models are tested in test_every_model.py."""

import json
import os

import pytest

import jaxsocial
from jaxsocial import UserError


def test_overwrite_replaces_only_an_export(tiny_run, tmp_path):
    out = tmp_path / "[1] *?"
    out.mkdir()
    (out / "model.json").write_text(theirs := '{"format": "layers-model"}')
    with pytest.raises(UserError, match="is not from jaxsocial"):
        jaxsocial.export(tiny_run, out=out, overwrite=True)
    with pytest.raises(UserError, match="is a file"):
        jaxsocial.export(tiny_run, out=out / "model.json", overwrite=True)
    (out / "model.json").rename(out / "theirs.json")
    step = jaxsocial.export(tiny_run, out=out)["step"]
    with pytest.raises(UserError, match="pass --overwrite"):
        jaxsocial.export(tiny_run, out=out)
    jaxsocial.export(tiny_run, out=out, overwrite=True)
    assert sorted(os.listdir(out)) == ["model.jaxexport", "model.json", "theirs.json"]
    assert json.loads((out / "model.json").read_text())["step"] == step
    assert (out / "theirs.json").read_text() == theirs
