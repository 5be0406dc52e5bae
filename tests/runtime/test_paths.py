import os
from pathlib import Path

import fsspec
import pytest
from etils.epath import backend

from jaxsocial import UserError
from jaxsocial.runtime import paths


@pytest.mark.parametrize("given", ["gs://a/b", "GS://a/b/", Path("gs://a/b")])
def test_a_buckets_name_survives(given):
    assert str(paths.resolved(paths.to_path(given)) / "c") == "gs://a/b/c"


def test_local_paths_stay_local(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert paths.to_path("~/run") == tmp_path / "run"
    assert not paths.is_bucket(paths.to_path("/gs/group/run"))  # a bucket, to epath
    with pytest.raises(UserError, match="neither a local path nor a bucket"):
        paths.to_path("ftp://a/b")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(monkeypatch, tmp_path):
    paths.write_whole(tmp_path / "a", "old")

    def full(_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        paths.write_whole(tmp_path / "a", "new")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a": "old"}


def test_a_folder_travels_to_a_bucket_and_back(bucket):
    with paths.staged(bucket / "a/b") as local:
        (local / "c").mkdir(parents=True)
        (local / "c/d").write_text("deep")
    assert list(map(str, paths.files_under(bucket / "a"))) == ["gs://mock/a/b/c/d"]
    with paths.fetched(bucket / "a") as local:
        assert (local / "b/c/d").read_text() == "deep"
    paths.remove(bucket / "a/b")
    assert paths.is_vacant(bucket / "a", "manifest")


def test_a_bucket_is_listed_afresh_and_fsspecs_settings_stay(bucket, monkeypatch):
    objects, cached = backend.fsspec_backend.fs(bucket), {}
    list_now = objects.ls

    def list_once(path, **options):
        return cached.setdefault(path, list_now(path, **options))

    monkeypatch.setattr(objects, "ls", list_once)
    monkeypatch.setattr(objects, "invalidate_cache", cached.clear)
    monkeypatch.setattr(fsspec.config, "conf", {})
    folder = paths.to_path("gs://mock") / "run"
    for count, name in enumerate("ab", 1):
        objects.pipe(f"mock/run/{name}", b"from another host")
        assert len(paths.children(folder)) == count
    assert fsspec.config.conf == {}
