import itertools
import json
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
from PIL import Image

import jaxsocial
from jaxsocial.backbones.pretrained import load_backbone
from jaxsocial.core.boxes import iou
from jaxsocial.data.records import LabelGroup, Schema
from jaxsocial.data.store import Dataset, write_dataset
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip
from jaxsocial.extract.given import Boxed, given_scene
from jaxsocial.extract.pipeline import Extractor
from jaxsocial.layers.roi_align import roi_align
from jaxsocial.sources.common.annotated import Annotated, annotated_contents, divide_options
from tests.extract.tiny_weights import tiny_options
from tests.extract.videos import moving_pattern, write_video

GROUPS = {
    "act": LabelGroup(("a", "b", "c"), False, "person"),
    "tie": LabelGroup(("x", "y"), False, "pair"),
}
PIXELS = moving_pattern(12, 64, 64)
BOXES = np.float32(
    [[2, 4, 30, 60], [34, 0, 60, 40], [0, 0, 20, 20], [9, 9, 40, 64], [40, 30, 64, 64]]
)


@dataclass(frozen=True)
class NoOptions:
    pass


def contents(clips, **values):
    return annotated_contents(clips, GROUPS, divide_options(NoOptions(), values)[1])


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    tiny = tiny_options(tmp_path_factory.mktemp("weights"))
    del tiny["frames"]
    return tiny | {"backbone_size": 64, "people": 3}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Frames 2 and 7 of a folder, with two and three people."""
    folder = tmp_path_factory.mktemp("frames")
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    scene = given_scene(
        (64, 64),
        [2, 7],
        [0, 0, 1, 1, 1],
        BOXES,
        track=[0, 1, 0, 1, 2],
        pairs=[[1, 0], [2, 4]],
        labels={"act": np.int32([0, 1, 2, -1, 0]), "tie": np.int32([1, 0])},
    )
    return Annotated("clip", "train", "", scene, [folder / "2.png", folder / "7.png"])


@pytest.fixture(scope="module")
def dataset(clip, options, tmp_path_factory):
    clips = [clip, clip._replace(name="by number", pixels=clip.pixels[0].parent)]
    made = contents(clips, **options, context=2, keep_frames=True, image_size="32,48", fps=10)
    path = tmp_path_factory.mktemp("annotated") / "dataset"
    write_dataset(path, made.schema, made.entries([0, 1]), total=2)
    return Dataset(path)


@pytest.fixture(scope="module")
def extractor(dataset):
    return Extractor.for_schema(replace(dataset.schema, image_size=None))


def test_boxes_alone_need_neither_files_nor_jax(clip):
    made = contents([clip._replace(pixels=["gone.jpg"] * 2)] * 3, pixels=False, context=5)
    assert [entry.scene for entry in made.entries([0, 2])] == [replace(clip.scene, seconds=0.4)] * 2
    wanted = {"frames": 2, "offsets": [0, 5], "people": 100, "objects": 0, "pairs": True}
    assert wanted.items() <= made.schema.extraction.items()
    assert "context" not in made.schema.extraction and made.schema.box_width == 0
    code = "import sys, jaxsocial.sources.common.annotated; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_clips_of_all_lengths_are_matched_by_spread_frames():
    clips = [Annotated("", "train", "", given_scene((9, 9), range(n), [], [])) for n in (3, 8, 5)]
    extraction = contents(clips, pixels=False).schema.extraction
    assert extraction["frames"] == 8 and "offsets" not in extraction


def test_pictures_are_checked_before_any_network_loads(clip, tmp_path):
    (tmp_path / "text.jpg").write_text("no image")
    turned, late = replace(clip.scene, size=(64, 32)), np.int32([2, 12])
    for change, message in (
        ({"pixels": [tmp_path / "a.jpg", tmp_path / "b.jpg"]}, r"a\.jpg does not exist, nor do 1"),
        ({"pixels": None}, "clip has no image or video.*pixels=false"),
        ({"pixels": [tmp_path / "text.jpg"] * 2}, r"text\.jpg: Cannot decode"),
        ({"scene": turned}, r"2\.png is shown at 64x64, but its boxes were drawn on 64x32"),
        (
            {"pixels": clip.pixels[0].parent, "scene": replace(clip.scene, source_frames=late)},
            "has frames 0 to 11",
        ),
    ):
        with pytest.raises(UserError, match=message):
            contents([clip, clip._replace(**change)], backbone="not/there")


@pytest.mark.parametrize("key", ["frames=3", "objects=3", "pairs=true", "image_size=64,64"])
def test_keys_that_would_be_ignored_are_refused(key):
    with pytest.raises(UserError, match=key.split("=")[0]):
        divide_options(NoOptions(), dict([key.split("=")]))


def test_proposals_follow_the_given_boxes_whose_labels_and_pairs_stay(dataset, clip):
    scene = dataset[0]
    np.testing.assert_equal(vars(scene), vars(dataset[1]))
    people = scene.is_person
    assert np.bincount(scene.frame[~people]).tolist() == [2, 2]
    np.testing.assert_array_equal(scene.boxes[people], BOXES)
    np.testing.assert_array_equal(scene.track[people], clip.scene.track)
    np.testing.assert_array_equal(scene.boxes[scene.pairs], BOXES[clip.scene.pairs])
    assert scene.labels["act"].tolist() == [0, 1, -1, -1, 2, -1, 0, -1, -1]
    same_frame = scene.frame[~people, None] == scene.frame[people]
    assert iou(scene.boxes[~people, None], BOXES[None])[same_frame].max() <= 0.75
    assert len(scene.images) == 2 and dataset.schema.image_size == (32, 48)


def test_features_are_those_of_the_boxes_and_of_the_pairs_unions(dataset, options):
    scene = dataset[0]
    maps, frames = load_backbone(options["backbone"])(np.stack([PIXELS[2], PIXELS[7]]))
    for got, frame, boxes in (
        (scene.box_features, scene.frame, scene.boxes),
        (scene.pair_features, [0, 1], np.float32([[2, 0, 60, 60], [0, 0, 64, 64]])),
    ):
        pooled = np.stack(
            [roi_align(feature_map, boxes / 32, (7, 7)).mean((1, 2)) for feature_map in maps]
        )
        expected = pooled[frame, np.arange(len(boxes))]
        np.testing.assert_allclose(got.astype("f4"), expected, rtol=2**-7, atol=1e-4)
    np.testing.assert_allclose(scene.frame_features.astype("f4"), frames, rtol=2**-7, atol=1e-4)


def test_new_input_with_the_same_boxes_gives_the_stored_scene(dataset, extractor, clip):
    [new], stored = extractor.scenes([Boxed(Clip(clip.pixels[0].parent), clip.scene)]), dataset[0]
    for key in ("source_frames", "boxes", "track", "box_features", "frame_features"):
        np.testing.assert_array_equal(getattr(new, key), getattr(stored, key))
    assert new.pairs.tolist() == [[0, 1], [4, 5], [4, 6], [5, 6]] and not new.images
    np.testing.assert_array_equal(new.pair_features[[0, 2]], stored.pair_features)


def test_detected_people_are_paired_in_every_segment_and_past_a_bad_file(extractor, tmp_path):
    video = Clip(write_video(tmp_path / "v.mp4", PIXELS * 2))
    segments = list(extractor.segments(video, 1, 0.6))
    np.testing.assert_allclose(
        [s[:2] for s in segments], [[0, 1], [0.6, 1.6], [1.2, 2.2], [1.4, 2.4]]
    )
    assert [s.scene.source_frames.tolist() for s in segments] == [
        [2, 7],
        [8, 13],
        [14, 19],
        [16, 21],
    ]
    error, whole = extractor.attempts([Clip(tmp_path / "gone.mp4"), video])
    assert isinstance(error, UserError) and "gone.mp4" in str(error)
    for scene in (whole, *(segment.scene for segment in segments)):
        both = itertools.combinations(np.flatnonzero(scene.is_person), 2)
        expected = [[a, b] for a, b in both if scene.frame[a] == scene.frame[b]]
        assert scene.pairs.tolist() == expected and len(scene.pair_features) == len(expected) > 0


def test_a_run_that_reads_frames_loads_no_network_for_given_boxes(dataset, clip):
    gone = {"detector": "not/there", "backbone": "not/there", "context": 0}
    extraction = json.loads(json.dumps(dataset.schema.extraction | gone))
    schema = Schema({}, 0, 0, "bfloat16", extraction, image_size=(32, 48))
    [scene] = Extractor.for_schema(schema).scenes([Boxed(Clip(clip.pixels[0].parent), clip.scene)])
    assert scene.images == dataset[0].images
    assert scene.box_features is None and not len(scene.pairs)


def test_videos_take_untracked_boxes_from_a_file_and_link_them(tmp_path):
    (tmp_path / "videos/hug").mkdir(parents=True)
    frames, rows = np.zeros((6, 64, 64, 3), np.uint8), []
    for number, frame in enumerate(frames):  # red and blue change places in every frame
        for left, colour in zip((4, 36), (0, 2)[:: (-1) ** number], strict=True):
            frame[8:56, left : left + 24, colour] = 255
            rows.append(f"{number + 1},-1,{left},8,24,48,0.9,-1,-1,-1")
    write_video(tmp_path / "videos/hug/v.mp4", frames)
    (tmp_path / "v.txt").write_text("\n".join(rows))
    settings = {"pixels": False, "detector": "not/there", "detector_size": 64, "frames": 6}
    settings |= {"validation": 0, "test": 0, "out": tmp_path / "out"}
    with pytest.raises(UserError, match="boxes=gone does not exist"):
        jaxsocial.prepare("videos", tmp_path / "videos", boxes="gone", **settings)
    jaxsocial.prepare("videos", tmp_path / "videos", boxes=tmp_path / "v.txt", **settings)
    scene = Dataset(tmp_path / "out")[0]
    assert scene.track.tolist() == [0, 1, 1, 0] * 3
    np.testing.assert_allclose(scene.boxes[:, 0], [4, 36] * 6, atol=1)
