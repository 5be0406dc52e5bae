import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsocial.config.schema import DataConfig
from jaxsocial.data.loading import loaders
from jaxsocial.data.loading.loaders import ResidentLoader, StreamedLoader
from jaxsocial.data.loading.sampler import BatchIndices, choose_frames
from jaxsocial.data.spec import BatchSpec
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.runtime.devices import make_mesh
from tests.data import ragged
from tests.data.ragged import training_plan

MESH = make_mesh(1, jax.devices()[:1])
DEVICE = jax.NamedSharding(MESH, jax.P())
ROWS = np.arange(30)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    return {
        dtype: ragged.write(
            folder / dtype,
            ragged.entries(len(ROWS), dtype=dtype),
            replace(ragged.SCHEMA, feature_dtype=dtype),
        )
        for dtype in ("float32", "bfloat16")
    }


def precompute(batch):
    return batch.box_features.take().astype(jnp.float32).max(-1)


def loader_of(kind, dataset, compute="float32", **options):
    config = DataConfig(**options)
    spec = BatchSpec.of(config, dataset.schema, dataset.index)
    return kind(dataset, spec, config, jnp.dtype(compute), precompute, MESH)


def batches_of(loader, plans):
    tables = loader.load_resident()
    assert jax.tree.map(jax.typeof, tables) == jax.tree.map(jax.typeof, loader.resident_shapes())

    @jax.jit
    def gather(tables, inputs):
        batch = loader.batch(tables, inputs)
        return batch._replace(box_features=batch.box_features.take())

    return [jax.device_get(gather(tables, inputs)) for inputs in loader.inputs(plans, DEVICE)]


def check_example(got, scene, loader, dtype):
    """Against a loop over frames and boxes. Returns whether the boxes were mirrored."""
    spec, resample = loader.spec, loader.config.short_clips == "resample"
    frames = choose_frames(
        np.array(scene.num_frames), np.array(got.seed), spec.frames, resample=resample
    )
    np.testing.assert_array_equal(got.frame_mask, frames >= 0)
    boxes = np.full(got.mask.shape, -1)
    for t, frame in enumerate(frames):
        for is_person, first, count in ((1, 0, spec.people), (0, spec.people, spec.objects)):
            rows = np.flatnonzero((scene.frame == frame) & (scene.is_person == is_person))
            for rank, box in enumerate(sorted(rows, key=lambda box: -scene.score[box])[:count]):
                boxes[t, first + rank] = box
    np.testing.assert_array_equal(got.mask, boxes >= 0)
    boxes = boxes[got.mask]
    features = scene.box_features[boxes].astype(dtype)
    assert got.box_features.dtype == got.frame_features.dtype == dtype
    np.testing.assert_array_equal(got.box_features[got.mask], features)
    np.testing.assert_array_equal(got.precomputed[got.mask], features.astype("f4").max(-1))
    np.testing.assert_array_equal(got.track[got.mask], scene.track[boxes])
    want = scene.frame_features[frames[frames >= 0]].astype(dtype)
    np.testing.assert_array_equal(got.frame_features[got.frame_mask], want)
    known = {name: labels for name, labels in got.labels.items() if got.labelled[name]}
    np.testing.assert_equal(known, scene.labels)
    corners = scene.boxes[boxes]
    if mirrored := not np.array_equal(got.boxes[got.mask], corners):
        corners[:, [0, 2]] = scene.size[0] - corners[:, [2, 0]]
        np.testing.assert_array_equal(got.boxes[got.mask], corners)
    return mirrored


@pytest.mark.parametrize(
    ("stored", "compute", "options"),
    [
        ("float32", "float32", {"frames": 4, "mirror": True}),
        ("float32", "bfloat16", {"frames": 3, "people": 1, "short_clips": "resample"}),
        ("bfloat16", "float32", {"objects": 0, "mirror": True}),  # invariants are cached
        ("bfloat16", "bfloat16", {"frames": 9, "people": 3, "short_clips": "resample"}),
    ],
)
def test_both_loaders_give_the_batches_of_a_plain_loop(
    stores, monkeypatch, stored, compute, options
):
    monkeypatch.setattr(loaders, "PIECE_BYTES", 1200)
    monkeypatch.setattr(loaders, "CHUNK_CLIPS", 8)
    dataset = stores[stored]
    plans = [
        BatchIndices(*row) for row in zip(*training_plan(ROWS, 1, np.arange(4), 8), strict=True)
    ]
    plans.append(
        BatchIndices(np.array([6, 3, 29, 0, 5, -1, -1, -1], np.int32), np.zeros(8, np.uint32))
    )
    mirrored = []
    for kind in (ResidentLoader, StreamedLoader):
        loader, flips = loader_of(kind, dataset, compute, **options), []
        for plan, batch in zip(plans, batches_of(loader, plans), strict=True):
            np.testing.assert_array_equal(batch.seed, plan.seed)
            for position, row in enumerate(plan.example):
                got = jax.tree.map(lambda x, position=position: x[position], batch)
                if row >= 0:
                    flips.append(check_example(got, dataset[row], loader, jnp.dtype(compute)))
                else:
                    assert not (
                        got.mask.any() or got.frame_mask.any() or any(got.labelled.values())
                    )
        mirrored.append(flips)
    assert mirrored[0] == mirrored[1] and not any(flips[32:])
    assert 6 <= sum(flips) <= 22 if options.get("mirror") else not any(flips)


def test_invariants_are_cached_only_where_no_frames_are_drawn(stores):
    cached = [
        loader_of(ResidentLoader, stores["float32"], frames=frames)
        .resident_shapes()
        .get("precomputed")
        for frames in (6, 7)
    ]
    assert cached[0] is None and cached[1] is not None


def test_a_batch_in_spent_memory_is_the_same_within_its_masks(stores):
    loader = loader_of(StreamedLoader, stores["bfloat16"], frames=5)
    first, second = (
        BatchIndices(*row) for row in zip(*training_plan(ROWS, 0, np.arange(2), 9), strict=True)
    )
    _, spent = loader.fetch(first)
    reused, fresh = loader.fetch(second, spent), loader.fetch(second)
    assert reused[1]["box_features"] is spent["box_features"]

    def visible(inputs):
        batch = loader.batch(None, jax.device_put(inputs))
        frames = batch.frame_features[batch.frame_mask]
        return batch._replace(box_features=batch.box_features.take(), frame_features=frames)

    jax.tree.map(np.testing.assert_array_equal, visible(reused), visible(fresh))


def test_one_huge_clip_does_not_set_the_padding(tmp_path, capfd):
    rows = ragged.entries(30)
    rows[1] = rows[1]._replace(scene=ragged.scene(1, frames=500, most=(200, 90)))
    dataset = ragged.write(tmp_path / "data", rows)
    loader = loader_of(StreamedLoader, dataset)
    assert (loader.spec.frames, loader.spec.people, loader.spec.objects) == (7, 2, 2)
    assert "data.people=200" in capfd.readouterr().err
    [batch] = batches_of(loader, [BatchIndices(np.array([1], np.int32), np.zeros(1, np.uint32))])
    check_example(jax.tree.map(lambda x: x[0], batch), dataset[1], loader, np.float32)


@pytest.mark.parametrize("kind", [ResidentLoader, StreamedLoader])
def test_a_corrupt_record_is_one_message(stores, tmp_path, kind):
    shutil.copytree(stores["float32"].path, tmp_path / "data")
    dataset = Dataset(tmp_path / "data")  # before the damage, which opening it would find
    [shard] = (tmp_path / "data").glob("scenes-train*")
    content = bytearray(shard.read_bytes())
    content[content.index(b"clip12") + 200] ^= 1
    shard.write_bytes(content)
    plans = [BatchIndices(np.array([row], np.int32), np.zeros(1, np.uint32)) for row in (12, 0)]
    with pytest.raises(UserError) as caught:
        batches_of(loader_of(kind, dataset), plans)
    assert str(caught.value).endswith("clip12 is corrupt). Prepare or copy it again.")
