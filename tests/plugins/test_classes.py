"""Classes that are passed from Python, in cells that are run as IPython runs them."""

import linecache

import jax
import pytest

import jaxsocial
from jaxsocial.errors import UserError
from jaxsocial.operators import GAT
from jaxsocial.plugins import source
from jaxsocial.plugins.classes import name_of
from jaxsocial.plugins.modules import find_class
from tests.training.tiny import TINY

IMPORTS = """
import flax.linen as nn
import numpy
from jax.numpy import tanh as squash
from jaxsocial.operators import MessagePassing
GAIN, x = 2.0, numpy.ones(3)
"""
HELPERS = """
def scaled(values):
    return GAIN * squash(values)

class Base(MessagePassing):
    def message(self, x, graph):
        return scaled(graph.senders(x))
"""
OPERATOR = """
class Mine(Base):
    how: str = "mean"

    @nn.compact
    def __call__(self, x, graph):
        return graph.aggregate(self.message(nn.Dense(x.shape[-1])(x), graph), self.how)

raise_if_run_again = 1 / (globals().get("__name__") == "__main__")
"""


@pytest.fixture
def notebook(write, monkeypatch):
    monkeypatch.setattr(source, "PASSED", {})
    monkeypatch.setattr("jaxsocial.plugins.classes.PASSED", source.PASSED)
    namespace = {"__name__": "__main__"}

    def run(*cells):
        for cell in cells:
            file = f"<cell-{len(linecache.cache)}>"
            monkeypatch.setitem(linecache.cache, file, (0, None, cell.splitlines(True), file))
            exec(compile(cell, file, "exec"), namespace)
        return namespace

    return run


def digest(kind):
    return source.read_source("model.operator", name_of(kind)).digest


def test_a_class_from_a_notebook_trains_and_its_run_opens_without_it(notebook, clips, tmp_path):
    mine, settings = notebook(IMPORTS, HELPERS, OPERATOR)["Mine"], TINY | {"train.steps": 2}
    result = jaxsocial.sweep(
        "msgrm/demo", settings, data=clips, out=tmp_path / "sweep", grid={"model.operator": [mine]}
    )
    assert result["rows"][0]["settings"] == {"model.operator": "__main__:Mine"}
    source.PASSED.clear()
    [run] = (tmp_path / "sweep/runs").iterdir()
    assert jaxsocial.load(run).module.operator.name == "Mine"


def test_only_what_the_class_uses_is_kept(notebook):
    mine = notebook(IMPORTS, HELPERS, OPERATOR)["Mine"]
    before, name = digest(mine), name_of(mine)
    copy = find_class("model.operator", name, {}, {"model.operator": source.PASSED[name]})
    assert copy is not mine and copy.message.__wrapped__.__globals__["scaled"](
        1.0
    ) == 2 * jax.nn.tanh(1.0)
    notebook("x = 5")
    assert digest(mine) == before
    notebook("GAIN = 3.0")
    assert digest(mine) != before


def test_defaults_are_those_that_the_class_was_made_with(notebook):
    cell = "how = 'sum'\n" + OPERATOR.replace('"mean"', "how").replace("graph):", "graph, n=how):")
    name = name_of(notebook(IMPORTS, HELPERS, cell, "how = 'max'")["Mine"])
    text = source.PASSED[name].files["notebook.py"].decode()
    assert text.count("'sum'") == 2 and "max" not in text


def test_what_cannot_be_written_down_is_refused(notebook):
    mine = notebook(IMPORTS, HELPERS, OPERATOR, "GAIN = numpy.ones(4)")["Mine"]
    with pytest.raises(UserError, match=r"it uses 'GAIN'.*pass my_ops:Mine"):
        name_of(mine)
    namespace = notebook()
    exec(OPERATOR, namespace)
    with pytest.raises(UserError, match="its source cannot be found"):
        name_of(namespace["Mine"])


def test_a_class_of_a_module_goes_by_its_name(write, monkeypatch, tmp_path):
    write("passed_ops.py", IMPORTS + HELPERS)
    monkeypatch.syspath_prepend(tmp_path)
    assert name_of(__import__("passed_ops").Base) == "passed_ops:Base"
    assert name_of(GAT) == "gat"
