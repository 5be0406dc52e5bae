import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from jaxsocial.data.records import LabelGroup
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.sources.features import read_scenes
from jaxsocial.sources.prepare import prepare

CLIPS, FRAMES, SLOTS = 6, 4, 3
GRID = (CLIPS, FRAMES, SLOTS)


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    mask, frame_mask = rng.random(GRID) < 0.7, np.arange(FRAMES) <= np.arange(CLIPS)[:, None]
    real = (mask & frame_mask[..., None])[..., None]
    corner = rng.uniform(2, 50, (*GRID, 2)).astype(np.float32)
    return {
        "box_features": np.where(real, rng.random((*GRID, 5), np.float32), np.nan),
        "frame_features": np.where(frame_mask[..., None], rng.random((CLIPS, FRAMES, 2)), np.inf),
        "boxes": np.where(real, np.concatenate([corner, corner + 9], -1), np.nan),
        "mask": mask,
        "frame_mask": frame_mask,
        "is_person": np.array([1, 1, 0]),
        "size": np.array([64, 80]),
        "labels": np.arange(CLIPS) % 2,
    }


@pytest.fixture
def prepared(tmp_path):
    def make(arrays, save=np.savez, **options):
        save(tmp_path / "f.npz", **{k: v for k, v in arrays.items() if v is not None})
        prepare("features", tmp_path / "f.npz", tmp_path / "d", options, overwrite=True)
        return Dataset(tmp_path / "d")

    return make


def assert_unpadded(scenes, arrays):
    assert len(scenes) == CLIPS
    for n, scene in enumerate(scenes):
        frames = [t for t in range(FRAMES) if arrays["frame_mask"][n, t]]
        at = [(t, s) for t in frames for s in range(SLOTS) if arrays["mask"][n, t, s]]
        assert scene.frame.tolist() == [t for t, _ in at]
        assert scene.is_person.tolist() == [s < 2 for _, s in at]
        for key in ("box_features", "boxes"):
            assert getattr(scene, key).tolist() == [arrays[key][n, t, s].tolist() for t, s in at]
        want = arrays["frame_features"][n, frames].astype(np.float32)
        np.testing.assert_array_equal(scene.frame_features, want, strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_one_file_of_padded_clips(prepared, arrays, tmp_path, save):
    dataset = prepared({**arrays, "boxes": np.asfortranarray(arrays["boxes"])}, save)
    assert_unpadded(list(dataset), arrays)
    assert [scene.labels["label"].argmax() for scene in dataset] == arrays["labels"].tolist()
    names, scenes = zip(*read_scenes(tmp_path / "f.npz"), strict=True)
    assert list(names) == dataset.index.name.tolist() == [f"f.npz[{n}]" for n in range(CLIPS)]
    assert_unpadded(scenes, arrays)


def test_a_folder_of_a_file_a_clip(arrays, tmp_path):
    for n in range(CLIPS):
        clip = {key: a[n] if len(a) == CLIPS else a for key, a in arrays.items()}
        clip |= {"labels": "ab"[n % 2], "group": n // 2, "split": "test" if n < 2 else "train"}
        np.savez(tmp_path / f"{5 * n}.npz", **clip)
    prepare("features", tmp_path, tmp_path / "d", {})
    dataset = Dataset(tmp_path / "d")
    assert_unpadded(list(dataset), arrays)
    assert dataset.schema.labels == {"label": LabelGroup(("a", "b"), False)}
    assert dataset.index.group.tolist() == list("001122")
    assert dataset.describe()["splits"] == {"train": 4, "test": 2}
    np.savez(tmp_path / "99.npz", **{**clip, "box_features": np.ones((FRAMES, SLOTS, 7))})
    with pytest.raises(UserError, match=r"99\.npz has 'box_features' 7 wide"):
        prepare("features", tmp_path, tmp_path / "e", {})


def test_several_label_groups(prepared, arrays):
    hot = np.array([[1, 1], [0, 0], [0, 1]] * 2)
    labels = {"labels_mood": hot, "classes_mood": ["z", "a"], "labels_hot": np.eye(6)}
    dataset = prepared({**arrays, "classes": ["no", "yes", "never"], **labels})
    assert dataset.schema.labels == {
        "label": LabelGroup(("no", "yes", "never"), False),
        "mood": LabelGroup(("z", "a"), True),
        "hot": LabelGroup(tuple("012345"), False),
    }
    np.testing.assert_array_equal([scene.labels["mood"] for scene in dataset], hot)


def test_each_input_alone(prepared):
    labels = {"labels": ["a", "b"]}
    scene = prepared({"boxes": np.tile([0, 0.25, 0.5, 1], (2, 1, 1, 1)), **labels})[0]
    assert scene.box_features is None
    assert (scene.boxes / (scene.size * 2)).tolist() == [[0, 0.25, 0.5, 1]]
    scene = prepared({"frame_features": np.ones((2, 3, 4)), **labels})[0]
    assert (scene.frame_features.shape, len(scene.frame)) == ((3, 4), 0)
    features = np.full((2, 3, 1, 4), 1.5, ml_dtypes.bfloat16)
    scene = prepared({"box_features": features, **labels}, dtype="bfloat16")[0]
    np.testing.assert_array_equal(scene.box_features, features[0, :, 0], strict=True)


def test_a_large_file_is_streamed(prepared, arrays, tmp_path):
    prepared(arrays)  # so that imports do not count
    np.savez(
        tmp_path / "big.npz", box_features=np.ones((200, 8, 4, 1024), np.float32), labels=[0] * 200
    )
    tracemalloc.start()
    prepare("features", tmp_path / "big.npz", tmp_path / "big", {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "big.npz").stat().st_size / 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": None}, r"f\.npz\[\d\]: '\w+' holds NaN"),
        ({"box_features": np.full((*GRID, 5), 1e300)}, "'box_features' holds NaN or infinity"),
        ({"mask": np.ones((6, 4, 2))}, r"\(6, 4, 2\), expected \(clips=6, frames=4, slots=3\)"),
        ({"boxes": np.ones((*GRID, 5))}, r"'boxes' has shape .*slots=3, 4\)"),
        ({"mask": np.full(GRID, 0.5)}, "'mask' must hold 0 or 1"),
        ({"masks": np.ones(GRID)}, "Did you mean 'mask'"),
        ({"size": None}, "need the array 'size'"),
        ({"frame_mask": np.zeros((6, 4))}, "no frames"),
        ({"labels": None}, "Expected an array 'labels'"),
        ({"labels": np.arange(5)}, r"'labels' has shape \(5,\)"),
        ({"labels": np.arange(6), "classes": ["a", "b"]}, "is 2 for clip 2. .*0 to 1"),
        ({"labels": np.full(6, np.nan)}, "is nan for clip 0"),
        ({"labels": np.full((6, 2), 2)}, "only 0 and 1"),
        ({"labels": np.array([{}] * 6)}, "never unpickled"),
        ({"split": ["train"] * 5 + ["test"], "group": [1] * 6}, "clip 5: Group '1'"),
    ],
)
def test_mistakes(prepared, arrays, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        prepared({**arrays, **change})
    assert {path.name for path in tmp_path.iterdir()} <= {"f.npz", "d.partial-jaxsocial"}


def test_read_scenes_needs_no_labels_but_checks_values(tmp_path):
    np.savez(tmp_path / "f.npz", box_features=np.ones((2, 3, 4)))
    ((name, scene),) = read_scenes(tmp_path / "f.npz")
    assert (name, scene.box_features.shape, scene.labels) == ("f.npz", (6, 4), {})
    np.savez(tmp_path / "f.npz", box_features=np.full((2, 3, 4), np.nan))
    with pytest.raises(UserError, match="NaN"):
        read_scenes(tmp_path / "f.npz")
    (tmp_path / "f.npz").write_text("text")
    with pytest.raises(UserError, match=r"np\.savez"):
        read_scenes(tmp_path / "f.npz")
