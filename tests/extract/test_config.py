import json
from dataclasses import asdict

import pytest

from jaxsocial.errors import UserError
from jaxsocial.extract.config import extraction_config


def test_explicit_keys_win_over_the_recipe():
    config = extraction_config({"frames": "16", "recipe": "Paper"})
    assert (config.frames, config.box_backbone) == (16, "timm/vgg16.tv_in1k")
    assert extraction_config({"recipe": "paper", "box_backbone": "null"}).box_backbone is None


def test_a_stored_config_means_the_same_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "net").mkdir()
    monkeypatch.chdir(tmp_path)
    config = extraction_config({"recipe": "paper", "backbone": "net", "box_backbone": None})
    assert config.backbone == str(tmp_path / "net")
    monkeypatch.chdir(tmp_path / "net")
    assert extraction_config(json.loads(json.dumps(asdict(config)))) == config


def test_settings_are_stored_as_version_1_did_unless_a_later_key_is_set():
    released = "recipe frames people objects threshold pixels detector backbone box_backbone stage"
    released += " bands detector_size backbone_size crop_size"
    assert list(extraction_config({}).to_json()) == released.split()
    config = extraction_config({"offsets": "0,5", "keep_frames": True, "image_size": "64,32"})
    assert extraction_config(json.loads(json.dumps(config.to_json()))) == config


@pytest.mark.parametrize(
    "values", [{"frame": 3}, {"frames": 0}, {"recipe": "x"}, {"detector": ""}, {"image_size": 64}]
)
def test_bad_keys_and_values_are_named(values):
    with pytest.raises(UserError, match=next(iter(values))):
        extraction_config(values)
