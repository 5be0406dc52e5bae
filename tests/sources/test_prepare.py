"""However `prepare` is split, stopped or repeated, it makes the dataset of one unbroken call."""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxsocial.data.store import Dataset, codec, finalize, is_dataset, parts, reader, writer
from jaxsocial.errors import UserError
from jaxsocial.runtime import paths
from jaxsocial.runtime.paths import copy_files, remove, to_path
from jaxsocial.sources import features
from jaxsocial.sources.prepare import prepare
from tests.buckets import Objects
from tests.extract.tiny_weights import tiny_options
from tests.extract.videos import moving_pattern, write_video

OPTIONS = {"clips": 24, "frames": 4, "groups": 8}  # groups make the splits take turns


class Killed(BaseException):
    pass


def make(out, overwrite=False, **options):
    return prepare("synthetic", None, out, OPTIONS | options, overwrite)


def content(path):
    """All that a reader sees, with the fingerprint worked out anew from the records."""
    data = Dataset(path)
    digest = hashlib.sha256(json.dumps(data.schema.to_json(), sort_keys=True).encode())
    for row, (name, split, group) in enumerate(
        zip(data.index.name, data.index.split, data.index.group, strict=True)
    ):
        digest.update(split.encode() + codec.encode(name, group, data[row], data.schema))
    assert digest.hexdigest()[:32] == data.fingerprint
    labels = [counts.toarray().tolist() for counts in data.label_counts.values()]
    return data.fingerprint, [column.tolist() for column in vars(data.index).values()], labels


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return content(make(tmp_path_factory.mktemp("unbroken") / "d")["path"])


@pytest.fixture
def made(monkeypatch):
    """The names of the clips that are stored from now on. `made.fault` is called before each."""

    class Made(list):
        def fault(self):
            pass

    names, encode = Made(), writer._encode

    def counted(*arguments):
        names.fault()
        row, record = encode(*arguments)
        names.append(row.name)
        return row, record

    monkeypatch.setattr(writer, "_encode", counted)
    return names


def stop_after(made, count, fault=lambda: os.kill(os.getpid(), signal.SIGTERM)):
    made.fault = lambda: len(made) == count and (vars(made).clear(), fault())


@pytest.mark.parametrize("seed", range(4))
def test_any_split_in_any_order_gives_the_same_dataset(tmp_path, unbroken, made, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(writer, "SAVE_SECONDS", [(0, 0), (9, 9)][seed % 2])
    monkeypatch.setattr(finalize, "SMALLEST_SHARD", [0, 15_000][seed // 2])
    assert make(tmp_path / "d", shard="1/3")["finished"] == 8  # an earlier try, split otherwise
    total = [2, 5, 30, 4][seed]
    for number in rng.permutation(total):
        result = make(tmp_path / "d", shard=f"{number}/{total}")
        assert (tmp_path / "d").exists() == ("fingerprint" in result) == (len(made) == 24)
    assert content(tmp_path / "d") == unbroken and len(made) == 24
    assert os.listdir(tmp_path) == ["d"]


def test_shares_that_run_at_once_join_once(tmp_path, unbroken):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda number: make(tmp_path / "d", shard=f"{number}/6"), range(6)))
    assert content(tmp_path / "d") == unbroken


@pytest.mark.parametrize(("max_shards", "shards"), [(128, [18]), (4, [2, 3])])
def test_plain_tfds_reads_many_shards_in_order(tmp_path, monkeypatch, max_shards, shards):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(writer, "SAVE_SECONDS", (0, 0))
    monkeypatch.setattr(finalize, "SMALLEST_SHARD", 0)
    monkeypatch.setattr(finalize, "_MAX_SHARDS", max_shards)
    index = Dataset(make(tmp_path / "d")["path"]).index
    assert len(list(tmp_path.glob("d/scenes-train*"))) in shards
    for split, source in tfds.builder_from_directory(tmp_path / "d").as_data_source().items():
        assert [r["name"].decode() for r in source] == index.name[index.split == split].tolist()


def test_an_unbroken_prepare_reads_and_copies_no_record(tmp_path, monkeypatch):
    monkeypatch.setattr(finalize, "_read", lambda *_: pytest.fail("A part was read."))
    assert make(tmp_path / "d")["clips"] == 24


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_keeps_every_finished_clip(tmp_path, unbroken, made, number):
    stop_after(made, 10, lambda: os.kill(os.getpid(), number))
    before = signal.signal(number, signal.default_int_handler)  # a background job ignores SIGINT
    with pytest.raises(SystemExit if number == signal.SIGTERM else KeyboardInterrupt):
        make(tmp_path / "d")
    signal.signal(number, before)
    assert not (tmp_path / "d").exists()
    assert content(make(tmp_path / "d")["path"]) == unbroken and len(made) == 24


def test_sigkill_keeps_the_saved_clips(tmp_path, unbroken, made):
    code = f"""
import os, sys
from jaxsocial.data.store import writer
from jaxsocial.sources.prepare import prepare
writer.SAVE_SECONDS, encode = (0, 0), writer._encode
writer._encode = lambda s, e, *r: os.kill(os.getpid(), 9) if e.name == "clip9" else encode(s, e, *r)
prepare("synthetic", None, sys.argv[1], {OPTIONS})"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "d"]).returncode == -9
    assert content(make(tmp_path / "d")["path"]) == unbroken and len(made) == 15


def stop_at_each_change(monkeypatch, kind, begin, run):
    """Calls `run` after `begin`, again and again. The Nth time, files freeze at the Nth change."""
    left = [-1]

    def mortal(method):
        def call(*arguments, **keywords):
            if left[0] == 0:
                raise Killed
            left[0] -= 1
            return method(*arguments, **keywords)

        return call

    for name in ("rename", "unlink", "write_bytes"):
        monkeypatch.setattr(kind, name, mortal(getattr(kind, name)))
    for changes in itertools.count():
        begin()
        left[0] = changes
        try:
            run()
            break
        except Killed:
            left[0] = -1
            yield
    left[0] = -1
    assert changes > 10


@pytest.fixture
def objects(bucket, tmp_path, monkeypatch):
    """The mock bucket, with the two things that other libraries do for a real one."""
    real = reader.ArrayRecordReader

    def read(path, options):
        (copy := tmp_path / uuid.uuid4().hex).write_bytes(to_path(path).read_bytes())
        return real(str(copy), options)

    def move(self, source, target, **_):  # gcsfs copies within the bucket, and deletes
        self.cp_file(source, target)
        self.rm_file(source)

    monkeypatch.setattr(reader, "ArrayRecordReader", read)
    monkeypatch.setattr(Objects, "mv", move)
    return bucket


def test_a_dataset_in_a_bucket(objects, unbroken):
    assert make(objects / "d", shard="1/2")["finished"] == 12
    with pytest.raises(UserError, match="does not exist"):
        Dataset(objects / "d")
    described = make(str(objects / "d"), shard="0/2")
    assert described["path"] == "gs://mock/d" and described["bytes"] > 0
    assert content(pickle.loads(pickle.dumps(Dataset(objects / "d"))).path) == unbroken
    assert [path.name for path in objects.iterdir()] == ["d"]


@pytest.mark.parametrize(
    ("where", "overwrite"), [("disk", False), ("disk", True), ("bucket", True)]
)
def test_a_join_may_stop_at_any_point(tmp_path, made, monkeypatch, request, where, overwrite):
    root = request.getfixturevalue("objects") if where == "bucket" else tmp_path
    start, work = root / "start", root / "work"
    small = functools.partial(make, overwrite=overwrite, clips=4, groups=2)
    monkeypatch.setattr(finalize, "write_tfds_metadata", lambda *_: None)  # these only take time
    monkeypatch.setattr(paths, "_lock", lambda _: contextlib.nullcontext())
    old = [content(small(start / "d", seed=1)["path"])] if overwrite else []
    new = content(small(root / "unbroken")["path"])
    with monkeypatch.context() as patch:
        patch.setattr(writer.DatasetWriter, "publish", lambda *_: sys.exit())
        small(start / "d", shard="0/2")
        with pytest.raises(SystemExit):
            small(start / "d", shard="1/2")

    def begin():
        remove(work)
        copy_files(start, work)
        made.clear()

    for _ in stop_at_each_change(monkeypatch, type(root), begin, lambda: small(work / "d")):
        visible = content(work / "d") if is_dataset(work / "d") else None
        assert visible in [None, new, *old]
        assert visible or where == "bucket" or not (work / "d").exists()
        if visible != new:
            assert content(small(work / "d")["path"]) == new and not made
            assert [path.name for path in work.iterdir()] == ["d"]


def test_clips_of_other_options_are_neither_used_nor_lost(tmp_path, unbroken, made):
    make(tmp_path / "d", shard="0/2")
    assert make(tmp_path / "d", shard="1/2", seed=1)["finished"] == 12
    assert content(make(tmp_path / "d")["path"]) == unbroken and len(made) == 36
    assert make(tmp_path / "d", shard="0/2")["fingerprint"] == unbroken[0]
    for options in ({}, {"shard": "0/2", "seed": 1}):
        with pytest.raises(UserError, match=r"exists.*--overwrite"):
            make(tmp_path / "d", **options)
    assert os.listdir(tmp_path) == ["d"]


def save_clip(folder, number, value):
    np.savez(folder / f"{number}.npz", frame_features=np.full((2, 3), value), labels=number % 2)


@pytest.mark.parametrize("mend", ["replace", "delete"])
def test_mending_a_bad_clip_redoes_only_what_changed(tmp_path, made, mend):
    (source := tmp_path / "source").mkdir()
    for number in range(20):
        save_clip(source, number, np.nan if number == 17 else number)
    with pytest.raises(UserError, match=r"17\.npz.*NaN"):
        prepare("features", source, source / "d", {})
    made.clear()
    save_clip(source, 17, 17) if mend == "replace" else (source / "17.npz").unlink()
    save_clip(source, 5, -5)
    (source / "2.npz").unlink()  # which moves clips to other places and splits
    prepare("features", source, source / "d", {})
    assert made == [f"{n}.npz" for n in [5, *[17] * (mend == "replace"), 18, 19]]
    assert content(source / "d") == content(prepare("features", source, tmp_path / "d", {})["path"])


def test_a_changed_video_behind_an_unchanged_table_is_noticed(tmp_path, made):
    options = tiny_options(tmp_path) | {"pixels": False, "frames": 2}
    for number in range(4):
        write_video(tmp_path / f"{number}.mp4", moving_pattern(3, seed=number))
    (tmp_path / "t.csv").write_text("path,label\n0.mp4,a\n1.mp4,b\n2.mp4,a\n3.mp4,b\n")
    prepare("videos", tmp_path / "t.csv", tmp_path / "d", options | {"shard": "0/2"})
    write_video(tmp_path / "1.mp4", moving_pattern(9))
    data = Dataset(prepare("videos", tmp_path / "t.csv", tmp_path / "d", options)["path"])
    assert made == [f"{number}.mp4" for number in (0, 1, 1, 2, 3)]
    assert data[1].source_frames.max() > 2


def test_without_origins_any_changed_file_redoes_all(tmp_path, made, monkeypatch):
    read = features.read
    monkeypatch.setattr(
        features, "read", lambda *arguments: read(*arguments)._replace(origins=None)
    )
    for number in range(6):
        save_clip(tmp_path, number, number)
    for _ in range(2):
        prepare("features", tmp_path, tmp_path / "d", {"shard": "0/2"})
    assert len(made) == 3
    save_clip(tmp_path, 1, -1)
    data = Dataset(prepare("features", tmp_path, tmp_path / "d", {})["path"])
    assert len(made) == 9 and data[1].frame_features.max() == -1


@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_a_damaged_part_is_made_anew(tmp_path, unbroken, damage):
    make(tmp_path / "d", shard="0/2")
    file = max(
        tmp_path.glob("*/parts/*.records"), key=lambda file: file.read_bytes().count(b"clip")
    )
    stored = file.read_bytes()
    file.write_bytes(stored[:999] if damage == "cut" else stored.replace(b"clip1", b"clip7"))
    with pytest.raises(UserError, match=r"damaged.*same command"):
        make(tmp_path / "d")
    assert content(make(tmp_path / "d")["path"]) == unbroken


def test_a_second_process_on_a_share_is_refused(tmp_path, unbroken, made):
    def intrude():
        with pytest.raises(UserError, match="in use"):
            make(tmp_path / "d", shard="0/2")
        make(tmp_path / "d", shard="1/2")

    stop_after(made, 3, intrude)
    assert content(make(tmp_path / "d", shard="0/2")["path"]) == unbroken


def test_a_full_disk_is_named_and_loses_no_saved_clip(tmp_path, unbroken, made, monkeypatch):
    if not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    monkeypatch.setattr(writer, "SAVE_SECONDS", (0, 0))
    real = parts.ArrayRecordWriter
    with monkeypatch.context() as patch:
        full = ("ArrayRecordWriter", lambda _, options: real("/dev/full", options))
        stop_after(made, 10, lambda: patch.setattr(parts, *full))
        with pytest.raises(UserError, match="No space left on the disk"):
            make(tmp_path / "d")
    assert content(make(tmp_path / "d")["path"]) == unbroken and len(made) == 25


def test_the_environment_divides_a_shard_further(tmp_path, made, monkeypatch):
    monkeypatch.setenv("JAXSOCIAL_PROCESSES", "2")
    with pytest.raises(UserError, match="JAXSOCIAL_PROCESS/JAXSOCIAL_PROCESSES"):
        make(tmp_path / "d")
    monkeypatch.setenv("JAXSOCIAL_PROCESS", "1")
    make(tmp_path / "d", shard="1/4")
    assert made == ["clip9", "clip10", "clip11"]


@pytest.mark.parametrize("shard", ["4/4", "1", "-1/2", "0/0", "a/b", 0.5])
def test_a_bad_shard_is_refused(tmp_path, shard):
    with pytest.raises(UserError, match="'shard' must be I/N, with I from 0"):
        make(tmp_path / "d", shard=shard)
    assert not os.listdir(tmp_path)
