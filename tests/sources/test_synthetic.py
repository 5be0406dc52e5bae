import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.sources.prepare import prepare
from jaxsocial.sources.synthetic import GROUP, Synthetic, SyntheticOptions


def scenes(**options):
    return [entry.scene for entry in Synthetic(SyntheticOptions(**options))]


def held_out_accuracy(summarise, clips):
    x = scale(np.array([summarise(scene) for scene in clips], np.float64))
    y = np.array([scene.labels[GROUP].argmax() for scene in clips])
    half = len(clips) // 2
    return LogisticRegression(max_iter=500).fit(x[:half], y[:half]).score(x[half:], y[half:])


def test_pooling_is_at_chance_and_company_is_not():
    clips = scenes(clips=1200, box_features=16)

    def pooled(scene):
        boxes = np.hstack(
            [scene.box_features.astype(np.float32), scene.boxes, scene.frame[:, None]]
        )
        parts = boxes[scene.is_person], boxes[~scene.is_person], scene.frame_features.astype(float)
        return np.concatenate([pool(part, axis=0) for part in parts for pool in (np.mean, np.max)])

    def company(scene):
        features = scene.box_features.astype(np.float32)
        return (features.T @ (scene.frame[:, None] == scene.frame) @ features).ravel()

    assert held_out_accuracy(pooled, clips) == pytest.approx(0.25, abs=0.055)  # three sigma
    assert held_out_accuracy(company, clips) > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"labels": 16, "multi_label": True},
        {"labels": 7, "multi_label": True, "fill": 0.1},
        {"people": 1, "objects": 29},
        {"objects": 0, "labels": 2},
        {"frames": 1280},
    ],
)
def test_labels_are_the_meetings_and_the_cast_never_changes(options):
    source = Synthetic(SyntheticOptions(clips=20, **options))
    names, bags = source.schema.labels[GROUP].names, set()
    for *_, scene in source:
        met = set()
        for frame in range(scene.num_frames):
            here = (scene.frame == frame) & (scene.category >= 2)
            cast = sorted(zip(scene.category[here] - 2, scene.is_person[here], strict=True))
            if len(cast) > 1:
                met.add("+".join(f"{'person' if p else 'object'}{kind}" for kind, p in cast))
        assert met == {names[c] for c in np.flatnonzero(scene.labels[GROUP])}
        bags.add(tuple(np.bincount(scene.category)))
    assert len(bags) == 1


def test_fill_and_seed():
    (first,), (again,), (other,) = (scenes(clips=1, frames=100, seed=seed) for seed in (0, 0, 1))
    assert len(first.frame) == 0.8 * 100 * 6
    assert first.box_features.tobytes() == again.box_features.tobytes()
    assert first.box_features.tobytes() != other.box_features.tobytes()


@pytest.mark.parametrize("frames", [1, 3])
def test_prepare_with_few_frames_and_no_features(tmp_path, frames):
    options = {"clips": "40", "frames": frames, "box_features": 0, "frame_features": 0}
    described = prepare("synthetic", None, tmp_path / "d", {**options, "groups": 5})
    assert described["splits"] == {"train": 24, "validation": 8, "test": 8}
    dataset = Dataset(tmp_path / "d")
    assert len(set(zip(dataset.index.group, dataset.index.split, strict=True))) == 5
    assert dataset[0].box_features is None and dataset[0].num_frames == frames


@pytest.mark.parametrize(
    ("format", "source", "options", "message"),
    [
        ("synthetic", None, {"clip": 3}, "Did you mean 'clips'"),
        ("synthetic", None, {"people": 1, "objects": 0}, "two boxes"),
        ("synthetic", None, {"frames": 100_000, "objects": 100}, "boxes are more than"),
        ("synthetic", ".", {}, "takes no source"),
        ("video", ".", {}, "Did you mean 'videos'"),
        ("videos", None, {}, "needs a source"),
        ("features", "absent.npz", {}, "absent.npz does not exist"),
    ],
)
def test_mistakes(tmp_path, format, source, options, message):
    with pytest.raises(UserError, match=message):
        prepare(format, source, tmp_path / "d", options)
