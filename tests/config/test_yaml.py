import pytest

from jaxsocial.config.files import MAX_BYTES, parse_yaml
from jaxsocial.errors import UserError

CLEAN = "data:\n  fold: 007\n  labels: [NA, 关系]\n"
ALIASES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(40)
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "  \n\n"])
def test_as_editors_save_it(encoding, ending):
    tree = parse_yaml(CLEAN.replace("\n", ending).encode(encoding), "a.yaml")
    assert tree == {"data": {"fold": "007", "labels": ["NA", "关系"]}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n\tsteps: 1", "line 2 .* has a tab"),
        ("seed: 1\t\n", "line 1 .* has a tab"),
        ("train:\n\xa0\xa0steps: 1", "line 2 has a no-break space"),
        ("seed: 1\nbase\uff1a a", "line 2 has a fullwidth colon"),
        ("seed=1", "a colon and a space"),
        ("seed: 1\nbase:a\nmodel: b", "line 3 .* a colon and a space"),
        ('base: "C:\\Users\\a.yaml"', "line 1 .* Use single quotes"),
        ("seed: [1\nbase: a\n", "line 2 .*from line 1"),
        ("seed: 1\nbase: a\nseed: 2", "line 3 .* 'seed' is given twice"),
        (b"base: caf\xe9 a", "not UTF-8"),
        pytest.param("- " * 900, "nested without end", id="deep"),
        pytest.param(ALIASES, "too large", id="aliases"),
        pytest.param("#" * (MAX_BYTES + 1), "too large", id="long"),
    ],
)
def test_the_cause_is_named(text, message):
    with pytest.raises(UserError, match=f"a.yaml.*{message}"):
        parse_yaml(text if isinstance(text, bytes) else text.encode(), "a.yaml")
