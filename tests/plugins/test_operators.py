"""Finding, importing and refusing users' operators and builders."""

import jax.numpy as jnp
import pytest

from jaxsocial.config.files import load_config, to_yaml
from jaxsocial.core.backend import PORTABLE
from jaxsocial.errors import UserError
from jaxsocial.models.msgrm import MSGRM
from jaxsocial.plugins.source import read_source
from jaxsocial.runs.code import current_sources
from tests.models.scenes import random_batch

SPEC = random_batch()[1]


def module(body="return x", arguments="x, adjacency, mask", top="", fields=""):
    return f"""import flax.linen as nn
{top}
class Mine(nn.Module):
    {fields}
    @nn.compact
    def __call__(self, {arguments}):
        {body}
"""


def build(name="my_ops:Mine", key="operator", **arguments):
    settings = {"model": {key: name, f"{key}_args": arguments, "width": 4}}
    config = load_config("msgrm/demo", settings)
    return getattr(MSGRM.create(config.model, SPEC, PORTABLE, current_sources(config)), key)


def gain_of(operator):
    return operator.module.apply({}, jnp.ones((1, 4)), jnp.eye(1), jnp.ones(1, bool))[0, 0]


@pytest.mark.parametrize(
    "name, file, helper, statement",
    [
        ("my_ops:Mine", "my_ops.py", "h.py", "import h"),
        ("operator:Mine", "operator.py", "lib/h.py", "import lib.h as h"),
        ("ops/my-ops.py:Mine", "ops/my-ops.py", "ops/h.py", "import h"),
        ("ops/mine.py:Mine", "ops/mine.py", "ops/h.py", "from ops import h"),
        ("pkg.mine:Mine", "pkg/mine.py", "pkg/h/__init__.py", "from . import h"),
        ("pkg/a.py:Mine", "pkg/a.py", "pkg/h.py", "import pkg.h; h = pkg.h"),
        ("installed:Mine", "site/installed/__init__.py", "site/installed/h.py", "from . import h"),
        ("my_ops:Mine", "my_ops.py", "on_path/h.py", "import h"),
    ],
)
def test_an_edit_to_a_helper_takes_effect_in_the_same_process(
    write, monkeypatch, tmp_path, name, file, helper, statement
):
    write("pkg/__init__.py", "")
    write("site/installed-1.dist-info/METADATA", "")
    write(file, module(f"{statement}; return x * h.GAIN"))
    for folder in ("site", "on_path"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    operators, digests = [], []
    for gain in (2, 3):  # the same size in the same second, which a .pyc would not notice
        write(helper, f"GAIN = {gain}")
        operators.append(build(name))
        digests.append(read_source("model.operator", name).digest)
    assert [gain_of(operator) for operator in operators] == [2, 3]
    assert digests[0] != digests[1]


def test_the_digest_leaves_out_dependencies_and_files_that_are_not_imported(write):
    write("my_ops.py", module(top="import json, scipy, jaxsocial.graph, h"))
    write("h.py", "import my_ops")
    write("notes.py", "")
    assert read_source("key", "my_ops:Mine").files.keys() == {"my_ops.py", "h.py"}


def test_arguments_take_their_fields_types_and_survive_yaml(write, tmp_path):
    fields = "a: float = 0; b: tuple[int, ...] = (); c: bool = True; d: int | None = 1; e: str = ''"
    write("my_ops.py", module(fields=fields))
    write("later.py", "from __future__ import annotations\n" + module(fields=fields))
    typed = {"a": 3e-4, "b": (1, 2), "c": False, "d": None, "e": "007"}
    text = {"a": "3e-4", "b": "[1,2]", "c": "false", "d": "null", "e": "007"}
    for name, given in (("my_ops:Mine", typed), ("later:Mine", text)):
        made = build(name, **given).module
        assert {key: getattr(made, key) for key in typed} == typed
    config = load_config("msgrm/demo", {"model.operator_args": typed})
    write("config.yaml", to_yaml(config))
    assert load_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    "name, arguments, message",
    [
        ("gta", {}, "Unknown operator 'gta'"),
        ("chebychev", {}, "Did you mean 'chebyshev'"),
        ("GAT", {"head": 2}, "Unknown argument 'head'. Did you mean 'heads'"),
        ("gat", {"heads": "two"}, "'heads' must be a whole number"),
        ("gat", {"heads": 0}, "'heads' must be at least 1"),
        ("gat", {"heads": 3}, "heads=3 must divide the width, 4"),
        ("gcn", {"heads": 2}, "takes no arguments"),
        ("my_op:Mine", {}, "cannot find my_op in"),
        ("ops/none.py:Mine", {}, "cannot find ops/none.py"),
        ("ops/mine:Mine", {}, "cannot find ops/mine"),
        ("__main__:Mine", {}, "Pass the class of your own"),
        ("my_ops:Mien", {}, "Unknown class 'Mien'.* Mine"),
        ("my_ops:nn", {}, "subclass of flax.linen.Module"),
    ],
)
def test_wrong_names_and_arguments_are_refused(write, name, arguments, message):
    write("my_ops.py", module())
    with pytest.raises(UserError, match=message):
        build(name, **arguments)


@pytest.mark.parametrize(
    "parts, message",
    [
        ({"top": "import not_here"}, r"does not import: .*my_ops.py, line 2: .*'not_here'"),
        ({"top": "def ("}, r"my_ops.py, line 2: invalid syntax"),
        ({"fields": "size: int"}, "Set model.operator_args.size"),
        ({"fields": "hops = 1.5"}, "Mine.hops is 1.5"),
        ({"arguments": "x, adjacency"}, r"It takes \(x, adjacency\).* subclass .*MessagePassing"),
        ({"arguments": "x, adjacency, mask, boxes"}, "any of kind, frame, box, track"),
        ({"body": "return x[:, :2]"}, r"\(33, 4\), and gave \(33, 2\)"),
        ({"body": "x"}, "gave NoneType"),
        ({"body": "return x if mask.any() else -x"}, "line 7: TracerBoolConversionError"),
        ({"body": "return nn.Dense(len(x))(x) @ x"}, "line 7: ScopeParamShapeError"),
        ({"body": "return nn.BatchNorm(False)(x)"}, "line 7: .*not train"),
        ({"body": "return nn.Dropout(0.5, deterministic=False)(x)"}, "line 7: .*dropout"),
    ],
)
def test_a_broken_operator_is_refused_with_its_line(write, parts, message):
    write("my_ops.py", module(**parts))
    with pytest.raises(UserError, match=message):
        build()


@pytest.mark.parametrize(
    "parts, message",
    [
        ({"arguments": "x"}, r"must take \(self, x, mask\)"),
        ({"arguments": "x, mask"}, r"a band \(5, 4, 2 \* reach \+ 1, 4\) or a dense .*\(20, 20\)"),
        ({"arguments": "x, mask, band", "body": "return band[:, :, :2]"}, r"gave \(5, 4, 2, 4\)"),
        ({"arguments": "x, mask, band", "body": "return band, x"}, "one more axis"),
        ({"arguments": "x, mask, band", "body": "self.sow('losses', 'a', 1)"}, "would be dropped"),
    ],
)
def test_a_broken_builder_is_refused(write, parts, message):
    write("my_ops.py", module(**parts))
    with pytest.raises(UserError, match=message):
        build(key="builder")


def test_a_subclass_of_gcn_inherits_neither_its_shortcut_nor_its_hops(write):
    write("my_ops.py", "from jaxsocial.operators import GCN\nclass Mine(GCN): pass")
    assert build("gcn") is None
    assert build().halo is None
    assert build("chebyshev", order=3).halo == 4
