import pkgutil
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs/limits.md").read_text(encoding="utf-8")
ROWS = [line.strip("| ").split(" | ") for line in PAGE.splitlines() if line.endswith("` |")]


def test_every_row_is_checked():
    assert len(ROWS) == PAGE.count("\n|") - 2 > 0


@pytest.mark.parametrize(("stated", "name"), [row[1:] for row in ROWS])
def test_a_stated_limit_is_the_one_in_force(stated, name):
    number, _, unit = stated.replace(",", "").partition(" ")
    value = pkgutil.resolve_name("jaxsocial." + name.strip("`"))
    assert value == int(number) * {"": 1, "MiB": 2**20}[unit]
