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


@pytest.mark.parametrize("values", [{"frame": 3}, {"frames": 0}, {"recipe": "x"}, {"detector": ""}])
def test_bad_keys_and_values_are_named(values):
    with pytest.raises(UserError, match=next(iter(values))):
        extraction_config(values)
