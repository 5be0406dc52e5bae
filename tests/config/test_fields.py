from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from jaxsocial.config.fields import apply, flatten, leaves, naming, parse_pairs, replace, setting
from jaxsocial.errors import UserError


@dataclass(frozen=True)
class Inner:
    rate: float = setting(0.1, low=0, high=1)
    steps: int | None = setting(5, low=1)
    windows: tuple[int, ...] = setting((4, 2), low=1)


@dataclass(frozen=True)
class Outer:
    name: str = "run"
    fast: bool = True
    mode: Literal["dense", "band"] = "dense"
    weights: dict[str, float] = field(default_factory=dict)
    train: Inner = Inner()


def values(settings):
    return {key: value for key, _, value in leaves(settings)}


@pytest.mark.parametrize(
    ("key", "given", "want"),
    [
        ("train.rate", "3e-4", 3e-4),
        ("train.rate", 1, 1.0),
        ("train.rate", np.float32(0.5), 0.5),
        ("train.steps", "1e3", 1000),
        ("train.steps", "010", 10),
        ("train.steps", "None", None),
        ("train.windows", np.array([8, 4]), (8, 4)),
        ("train.windows", "[8, 4]", (8, 4)),
        ("train.windows", "8,4", (8, 4)),
        ("train.windows", 8, (8,)),
        ("name", "007", "007"),
        ("name", "${name}", "${name}"),
        ("name", Path("a/b"), "a/b"),
        ("fast", "False", False),
        ("mode", "BAND", "band"),
    ],
)
def test_a_value_takes_its_fields_type_and_changes_nothing_else(key, given, want):
    got = values(apply(Outer(), {key: given}))
    assert got == {**values(Outer()), key: want} and type(got[key]) is type(want)


@pytest.mark.parametrize(
    ("key", "given", "message"),
    [
        ("train.rat", 1, "Did you mean 'train.rate'"),
        ("steps", 1, "train.steps"),
        ("train.rate", "2", "from 0 to 1"),
        ("train.rate", "nan", "a number"),
        ("train.rate", "${oc.env:HOME}", "a number"),
        ("train.rate", None, "a number"),
        ("train.steps", 2.5, "a whole number"),
        ("train.steps", True, "a whole number"),
        ("train.steps", "[", "a whole number"),
        ("train.windows", "4,0", "at least 1"),
        ("train.rate", "", "a number"),
        ("weights", "2", "weights.NAME=2"),
        ("weights.a", "x", "a number"),
        ("train", "3", "a section, with keys such as 'train.rate'"),
        ("fast", "maybe", "true or false"),
        ("mode", "sparse", "one of dense, band"),
    ],
)
def test_a_mistake_names_the_file_and_the_mend(key, given, message):
    with pytest.raises(UserError, match=f"^run.yaml: .*{message}"):
        apply(Outer(), {key: given}, "run.yaml")


def test_nested_and_dotted_keys_agree_and_dictionaries_grow():
    nested = {"train": {"rate": 0.5}, "weights": {"a": "2"}}
    assert flatten(nested) == {"train.rate": 0.5, "weights.a": "2"}
    settings = apply(apply(Outer(), nested), {"weights.b.c": 3})
    assert settings == Outer(weights={"a": 2.0, "b.c": 3.0}, train=Inner(rate=0.5))


def test_replace_checks_nothing():
    assert replace(Outer(), {"train.rate": "x", "train.steps": -1}).train == Inner("x", -1)


def test_pairs():
    assert parse_pairs(["a.b = x=1", "c="]) == {"a.b": "x=1", "c": ""}
    with pytest.raises(UserError, match="key=value"):
        parse_pairs(["a"])


@dataclass(frozen=True)
class Named:
    fold: str | None = naming()
    labels: tuple[str, ...] | None = naming()
    weights: str | None = "file"


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("hug (long),kick [2]", ("hug (long)", "kick [2]")),
        ("(a) b,c (d)", ("(a) b", "c (d)")),
        ("[hug (long), kick [2]]", ("hug (long)", "kick [2]")),
        ("""('a, b', "c", kids',)""", ("a, b", "c", "kids'")),
        ("none,null,007", ("none", "null", "007")),
        ("None", ("None",)),
        ("[]", ()),
        ("null", None),
    ],
)
def test_lists_of_text_part_at_commas_alone(text, want):
    assert apply(Named(), {"labels": text}).labels == want


def test_none_is_a_name_only_where_names_come_from_data():
    assert apply(Named(), {"fold": "None", "weights": "None"}) == Named("None", None, None)


def test_empty_values_clear_what_may_be_empty():
    full = Outer(weights={"a": 1.0})
    cleared = apply(full, {"train": "", "train.steps": "", "weights": ""})
    assert cleared == Outer(train=Inner(steps=None))
    assert apply(Named("a"), {"fold": ""}) == Named()
