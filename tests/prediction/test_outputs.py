"""`predict --out` replaces a file whole or not at all, and never one that was edited."""

import json
import os
from pathlib import Path

import pytest

from jaxsocial import UserError
from jaxsocial.prediction.output import check_out, write_out


def predict(out, score, overwrite=False):
    check_out(out, overwrite)
    write_out(out, {"predictions": [{"input": "a.mp4", "scores": {"hug": score}}]}, overwrite)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("a.csv", lambda old: old.replace(b"\r\n", b",checked\r\n")),
        ("a.csv", lambda old: old.replace(b"hug", b"hit")),
        ("a.csv", lambda old: old.replace(b"\r\n", b"\n")),
        ("a.json", lambda old: old.replace(b"0.25", b"0.26")),
        ("a.json", lambda old: json.dumps(json.loads(old), indent=1).encode()),
    ],
)
def test_an_edited_file_is_replaced_only_on_request(tmp_path, name, edit):
    out = tmp_path / "[1] *?" / name
    predict(out, 0.5), predict(out, 0.25)
    out.write_bytes(edited := edit(out.read_bytes()))
    check_out(out, True)  # of a prediction that then failed
    with pytest.raises(UserError, match=r"edited.*--overwrite"):
        predict(out, 0.75)
    assert out.read_bytes() == edited
    predict(out, 0.75, overwrite=True), predict(out, 0.125)
    assert b"0.125" in out.read_bytes()


def test_an_edit_during_prediction_loses_neither_file(tmp_path):
    check_out(out := tmp_path / "a.json", False)
    out.write_text("mine")
    with pytest.raises(UserError, match=r"are in .*a-2\.json"):
        write_out(out, {"predictions": []}, overwrite=False)
    assert out.read_text() == "mine"
    assert json.loads((tmp_path / "a-2.json").read_bytes()) == {"predictions": []}


@pytest.mark.parametrize("failing", ["write_bytes", "write_text", "replace"])
def test_a_failed_write_keeps_the_old_file_replaceable(tmp_path, monkeypatch, failing):
    predict(out := tmp_path / "a.csv", 0.5)
    old, names, original = out.read_bytes(), sorted(os.listdir(tmp_path)), getattr(Path, failing)

    def fail(path, argument):
        if failing != "replace":
            original(path, argument[:5])
        elif argument != out:
            return original(path, argument)
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, failing, fail)
        predict(out, 0.25)
    assert (out.read_bytes(), sorted(os.listdir(tmp_path))) == (old, names)
    predict(out, 0.25)


def test_links_permissions_and_neighbours_stay(tmp_path):
    (target := tmp_path / "private.csv").touch(0o600)
    (out := tmp_path / "a.csv").symlink_to(target)
    (tmp_path / "private.csv.partial").write_text("mine")
    predict(out, 0.5), predict(out, 0.25)
    assert out.is_symlink() and b"0.25" in target.read_bytes()
    assert target.stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "private.csv.partial").read_text() == "mine"
