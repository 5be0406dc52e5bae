from collections import Counter

import pytest

from jaxsocial.errors import UserError
from jaxsocial.sources.public.ut_interaction import UTInteractionOptions, list_clips


def listed(folder, number=None):
    items, _ = list_clips(folder, UTInteractionOptions(number))
    return [(item.group, item.split, *item.labels["label"]) for item in items]


def test_either_set_from_its_folder_or_the_parent(tmp_path):
    for name in ("one/0_1_4.avi", "one/1_10_0.avi", "two/0_11_1.avi", "two/1_20_5.avi"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert listed(tmp_path / "one") == [("1", "train", "punch"), ("10", "test", "shake_hands")]
    assert listed(tmp_path, 2) == [("11", "train", "hug"), ("20", "test", "push")]
    with pytest.raises(UserError, match="set=1 or set=2"):
        listed(tmp_path)
    with pytest.raises(UserError, match="no videos of set 2"):
        listed(tmp_path / "one", 2)
    (tmp_path / "one/2_1_6.avi").touch()
    with pytest.raises(UserError, match=r"2_1_6\.avi: .*0 to 5"):
        listed(tmp_path / "one")


def test_the_real_set(real_data):
    clips = listed(real_data / "ut_interaction", 1)
    assert {group for group, _, _ in clips} == {str(sequence) for sequence in range(1, 11)}
    assert list(Counter(label for _, _, label in clips).values()) == [10] * 6
