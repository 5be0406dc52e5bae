import dataclasses
import itertools

import jax
import ml_dtypes
import numpy as np
import pytest
from PIL import Image

from jaxsocial.backbones.pretrained import load_backbone
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.extract import detect
from jaxsocial.extract.config import extraction_config
from jaxsocial.extract.decode import Clip
from jaxsocial.extract.pipeline import Extractor
from jaxsocial.layers.roi_align import roi_align
from tests.extract.tiny_weights import RESNET_WIDTH, VGG_WIDTH, tiny_options, write_vgg
from tests.extract.videos import moving_pattern, write_video


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return tiny_options(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def extractor(options):
    extractor = Extractor(extraction_config(options))
    extractor.batch_size = 3  # as on an accelerator, clips then share batches
    return extractor


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    shapes = [(20, 120, 80), (1, 50, 50), (3, 90, 64), (9, 64, 64), (7, 120, 80)]
    return [
        Clip(write_video(folder / f"{seed}.mp4", moving_pattern(*shape, seed)))
        for seed, shape in enumerate(shapes)
    ]


def test_scenes_are_well_formed(extractor, clips):
    scenes = list(extractor.scenes(clips))
    assert [scene.num_frames for scene in scenes] == [4, 1, 3, 4, 4]
    assert scenes[0].size == (120, 80)
    assert (extractor.box_width, extractor.frame_width) == (RESNET_WIDTH, RESNET_WIDTH)
    assert set(np.concatenate([scene.is_person for scene in scenes])) == {False, True}
    for scene in scenes:
        assert scene.box_features.shape == (len(scene.boxes), RESNET_WIDTH)
        assert scene.frame_features.shape == (scene.num_frames, RESNET_WIDTH)
        assert scene.box_features.dtype == scene.frame_features.dtype == ml_dtypes.bfloat16
        assert (scene.boxes >= 0).all() and (scene.boxes <= scene.size * 2).all()
        assert (np.diff(scene.frame) >= 0).all()
        np.testing.assert_array_equal(scene.is_person, scene.category == 1)
        np.testing.assert_array_equal(scene.is_person, scene.track >= 0)
        places = np.stack([scene.frame, scene.track], 1)[scene.is_person]
        assert len(np.unique(places, axis=0)) == len(places)


def test_a_clip_gives_the_same_bits_in_any_company(extractor, clips):
    alone = [next(extractor.scenes([clip])) for clip in clips]
    order = np.random.default_rng(0).integers(len(clips), size=20)
    for i, scene in zip(order, extractor.scenes(clips[i] for i in order), strict=True):
        np.testing.assert_equal(vars(scene), vars(alone[i]))


def test_the_accelerator_path_stays_near_float32(options, extractor, clips, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("jaxsocial.extract.device.default_dtype", lambda _: ml_dtypes.bfloat16)
    fast = Extractor(extraction_config(options | {"box_backbone": write_vgg(tmp_path)}))
    assert fast.batch_size > 1 and fast.networks.detector.dtype == ml_dtypes.bfloat16
    got, exact = next(fast.scenes(clips[:1])), next(extractor.scenes(clips[:1]))
    assert got.boxes.dtype == got.score.dtype == np.float32
    assert got.box_features.astype(np.float32).any(axis=1).all()
    a, b = (scene.frame_features.astype(np.float32) for scene in (got, exact))
    assert np.linalg.norm(a - b) < 0.03 * np.linalg.norm(b)


def test_an_endless_source_is_read_lazily(extractor, clips):
    scenes = extractor.scenes(itertools.chain(clips[1:2], itertools.repeat(clips[0])))
    assert [scene.num_frames for scene in itertools.islice(scenes, 2)] == [1, 4]


def test_a_bad_clip_is_named(extractor, clips, tmp_path):
    with pytest.raises(UserError, match=r"gone\.mp4"):
        list(extractor.scenes([clips[0], Clip(tmp_path / "gone.mp4")]))


def test_without_pixels_the_boxes_stay_and_no_backbone_is_read(options, extractor, clips):
    bare = Extractor(extraction_config(options | {"pixels": False, "backbone": "not/there"}))
    got, full = next(bare.scenes(clips[:1])), next(extractor.scenes(clips[:1]))
    assert (bare.box_width, bare.frame_width) == (0, 0)
    assert got.box_features is None and got.frame_features is None
    np.testing.assert_allclose(got.boxes, full.boxes, atol=1e-2)
    np.testing.assert_array_equal(got.track, full.track)


def test_nothing_confident_gives_frames_without_boxes(options, clips):
    config = extraction_config(options | {"threshold": 1, "objects": 0})
    scene = next(Extractor(config).scenes(clips[:1]))
    assert scene.boxes.shape == (0, 4) and scene.box_features.shape == (0, RESNET_WIDTH)
    assert scene.num_frames == 4


@pytest.mark.parametrize("crops", [False, True])
def test_box_features_are_those_of_torchvision_regions(options, tmp_path, crops):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    pixels = np.stack([moving_pattern(1, 96, 96, seed)[0] for seed in range(2)])
    for i, frame in enumerate(pixels):
        Image.fromarray(frame).save(tmp_path / f"{i}.png")
    config = extraction_config(options | {"detector_size": 96, "backbone_size": 96})
    if crops:
        config = dataclasses.replace(config, box_backbone=str(write_vgg(tmp_path / "vgg")))
    extractor = Extractor(config)
    extractor.batch_size = 2
    scene = next(extractor.scenes([Clip(tmp_path)]))
    assert 2 < len(scene.boxes) < 16  # several chunks of crops, and some slots left empty

    def regions(maps, size, scale):
        rois = torch.tensor(np.column_stack([scene.frame, scene.boxes])).float()
        maps = torch.tensor(np.asarray(maps)).float().permute(0, 3, 1, 2)
        return ops.roi_align(maps, rois, size, scale, 2, aligned=True).permute(0, 2, 3, 1).numpy()

    maps, frame_features = load_backbone(config.backbone)(pixels)
    if crops:
        assert extractor.box_width == VGG_WIDTH
        expected = load_backbone(config.box_backbone)(regions(pixels, 32, 1))[1]
    else:
        expected = regions(maps, 7, 1 / 32).mean((1, 2))
    for got, truth in ((scene.box_features, expected), (scene.frame_features, frame_features)):
        np.testing.assert_allclose(got.astype(np.float32), truth, rtol=2**-7, atol=1e-4)


def test_two_people_are_tracked_through_a_real_push(real_data):
    clip = Clip(real_data / "ut_interaction/segmented_set1/16_3_5.avi")
    scene = next(Extractor(extraction_config({"frames": 6, "pixels": False})).scenes([clip]))
    first, second = (scene.boxes[scene.track == track] for track in (0, 1))
    assert scene.track.max() == 1 and len(first) == len(second) == 6
    assert len(set(np.sign(first[:, 0] - second[:, 0]))) == 1  # they never change sides


def test_the_pose_recipe_pools_the_third_stage_in_an_upper_and_a_lower_band(options, tmp_path):
    pixels = moving_pattern(1, 96, 96, 0)[0]
    Image.fromarray(pixels).save(tmp_path / "0.png")
    config = extraction_config(
        options | {"recipe": "pose", "detector_size": 96, "backbone_size": 96}
    )
    extractor = Extractor(config)
    scene = next(extractor.scenes([Clip(tmp_path)]))
    whole = load_backbone(config.backbone)
    normalized = (pixels[None] / np.float32(255) - np.float32(whole.mean)) / np.float32(whole.std)
    _, seen = whole.module.apply({"params": whole.params}, normalized, capture_intermediates=True)
    third = seen["intermediates"]["layer3_0"]["__call__"][0][0]
    upper, lower = scene.boxes / 16, scene.boxes / 16
    upper[:, 3] = lower[:, 1] = (upper[:, 1] + upper[:, 3]) / 2
    want = np.concatenate(
        [roi_align(third, b, (1, 1), samples=14)[:, 0, 0] for b in (upper, lower)], 1
    )
    assert (extractor.box_width, extractor.frame_width) == (want.shape[1], third.shape[-1])
    np.testing.assert_allclose(scene.box_features.astype("f4"), want, rtol=0.01, atol=1e-3)
    np.testing.assert_allclose(scene.frame_features[0].astype("f4"), third.mean((0, 1)), rtol=0.01)


def test_stages_and_bands_are_refused_where_they_would_be_ignored(options, tmp_path):
    with pytest.raises(UserError, match="'stage' needs a ResNet"):
        Extractor(extraction_config(options | {"backbone": write_vgg(tmp_path), "stage": 3}))
    with pytest.raises(UserError, match="set bands=1"):
        extraction_config({"recipe": "paper", "bands": 2})


def test_a_dataset_names_the_revisions_of_the_networks_that_it_ran(options, monkeypatch):
    weights = options["backbone"]
    monkeypatch.setattr("jaxsocial.extract.pipeline.pinned", lambda name: f"{name}@abc")
    monkeypatch.setattr(detect, "load_backbone", lambda _, *rest: load_backbone(weights, *rest))
    config = extraction_config({"backbone": "a/net", "detector": "a/detr"})
    schemas = [Extractor.for_dataset(config, detects).schema({}) for detects in (True, False)]
    names = [(schema.extraction["backbone"], schema.extraction["detector"]) for schema in schemas]
    assert names == [("a/net@abc", "a/detr@abc"), ("a/net@abc", "a/detr")]

    def with_backbone(name):
        return dataclasses.replace(
            schemas[0], extraction=schemas[0].extraction | {"backbone": name}
        )

    for run, data in (("a/net", "a/net@abc"), ("a/net@abc", "a/net")):
        BatchSpec(1, 1, 0, with_backbone(run)).check_dataset("data", with_backbone(data))
    with pytest.raises(UserError, match="prepared with backbone=a/net@def"):
        BatchSpec(1, 1, 0, schemas[0]).check_dataset("data", with_backbone("a/net@def"))
