"""Labels of people and pairs, encoded frames and views, from the store to a batch."""

import io
from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import Image

from jaxsocial.config.schema import DataConfig
from jaxsocial.data.loading.loaders import ResidentLoader, StreamedLoader
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.data.records import LabelGroup, Schema
from jaxsocial.data.spec import BatchSpec
from jaxsocial.data.store import Entry
from jaxsocial.errors import UserError
from jaxsocial.runtime.devices import make_mesh
from tests.data import ragged
from tests.training import toy

MESH = make_mesh(1, jax.devices()[:1])
SIDES = LabelGroup(("left", "right", "still"), False, "person", ("right", "left", "still"))
GROUPS = {"side": SIDES, "tie": LabelGroup(("kin", "none"), False, "pair")}
SCHEMA = Schema(GROUPS, 6, 4, "float32", pair_width=2, image_size=(16, 8))
PLAN = BatchIndices(np.r_[np.arange(12), -1].astype("i4"), np.arange(1, 27, 2, dtype="u4"))


def scene(number):
    base, rng = ragged.scene(number, frames=3, most=(4, 2)), np.random.default_rng(number)
    people = np.flatnonzero(base.is_person)
    pairs = [(a, b) for a in people for b in people if a < b and base.frame[a] == base.frame[b]]
    picture, file = np.zeros((8, 16, 3), np.uint8), io.BytesIO()
    picture[:, :8] = 200
    Image.fromarray(picture).save(file, "JPEG")
    sides = np.where(base.is_person, rng.integers(-1, 3, len(base.frame)), -1)
    return replace(
        base,
        labels={"side": sides} | ({"tie": rng.integers(-1, 2, len(pairs))} if number % 4 else {}),
        pairs=np.array(pairs, np.int32).reshape(-1, 2),
        pair_features=rng.normal(size=(len(pairs), 2)).astype("f4"),
        images=(file.getvalue(),) * 3,
    )


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    entries = [Entry(f"s{n}", "train", "", scene(n)) for n in range(12)]
    return ragged.write(tmp_path_factory.mktemp("forms") / "data", entries, SCHEMA)


def batch_of(kind, dataset, spec, config):
    loader = kind(dataset, spec, config, np.float32, lambda batch: None, MESH)
    [inputs] = loader.inputs([PLAN], jax.NamedSharding(MESH, jax.P()))
    return jax.device_get(jax.jit(loader.batch)(loader.load_resident(), inputs))


@pytest.mark.parametrize("kind", [ResidentLoader, StreamedLoader])
def test_each_person_and_pair_keeps_its_label(dataset, kind):
    spec = BatchSpec.of(DataConfig(), SCHEMA, dataset.index, ("person", "pair"))
    batch = batch_of(kind, dataset, spec, DataConfig())
    features = np.asarray(batch.pair_features.take())
    assert not any(known[-1].any() for known in batch.labelled.values())
    for row in range(12):
        want, known = scene(row), batch.labelled["side"][row]
        sides = zip(batch.boxes[row][known], batch.labels["side"][row][known], strict=True)
        assert {(*box, hot.argmax()) for box, hot in sides} == {
            (*box, side)
            for box, side in zip(want.boxes, want.labels["side"], strict=True)
            if side >= 0
        }
        frame, pair = np.nonzero(batch.pairs[row, ..., 0] >= 0)
        boxes = batch.boxes[row, frame[:, None], batch.pairs[row, frame, pair]]
        np.testing.assert_array_equal(boxes, want.boxes[want.pairs])
        np.testing.assert_array_equal(features[row, frame, pair], want.pair_features)
        ties = np.where(batch.labelled["tie"][row], batch.labels["tie"][row].argmax(-1), -1)
        np.testing.assert_array_equal(ties[frame, pair], want.labels.get("tie", -1))
    counts = dataset.label_counts["side"].toarray()
    np.testing.assert_array_equal(counts, batch.labels["side"][:12].sum((1, 2)))


def test_a_mirror_turns_frames_boxes_and_sides_together(dataset):
    spec = BatchSpec.of(DataConfig(), SCHEMA, dataset.index, ("person",), pixels=True)
    plain, mixed = (batch_of(StreamedLoader, dataset, spec, DataConfig(mirror=m)) for m in (0, 1))
    turned = mixed.images[:12, 0, 0, 0, 0] < 100
    assert 2 < turned.sum() < 10 and (plain.images[:12, :, :, :7] > 180).all()
    for row, is_turned in enumerate(turned):
        order = [1, 0, 2] if is_turned else [0, 1, 2]
        np.testing.assert_array_equal(
            mixed.labels["side"][row], plain.labels["side"][row][..., order]
        )
        assert np.array_equal(mixed.boxes[row], plain.boxes[row]) != is_turned


@pytest.mark.parametrize("kind", [ResidentLoader, StreamedLoader])
def test_views_come_back_matched_to_the_run_by_name(tmp_path, kind):
    dataset = toy.write(tmp_path / "data")
    groups = toy.SCHEMA.labels | {"kind": LabelGroup(("c", "b", "a"), False)}
    run = replace(toy.SCHEMA, labels=groups, tables={"actors": np.array(["博", "Dee"])})
    batch = batch_of(kind, dataset, BatchSpec(0, 0, 0, run), DataConfig())
    assert not (batch.present["画面"][-1].any() or batch.labelled["kind"][-1])
    for row in range(12):
        want = toy.record(row)
        for name, vectors in batch.vectors.items():
            got = vectors[row][batch.present[name][row]]
            np.testing.assert_array_equal(got, want.vectors.get(name, got[:0]))
        assert batch.labels["kind"][row].argmax() == 2 - want.labels["kind"][0]
        np.testing.assert_array_equal(
            np.flatnonzero(batch.labels["tags"][row]), want.labels["tags"]
        )
        assert batch.ids["actors"][row].tolist() == [-1, 0 if row % 3 == 2 else -1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extraction": {"clip": "other"}}, "clip=other"),
        ({"tables": {"attributes": np.array(["b", "a"])}}, "other columns"),
    ],
)
def test_views_of_equal_width_that_mean_something_else_are_refused(change, message):
    ours = replace(
        toy.SCHEMA, extraction={"clip": "one"}, tables={"attributes": np.array(["a", "b"])}
    )
    BatchSpec(0, 0, 0, ours).check_dataset("same", ours)
    with pytest.raises(UserError, match=message):
        BatchSpec(0, 0, 0, ours).check_dataset("other", replace(ours, **change))
