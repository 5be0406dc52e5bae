import jax
import pytest

from jaxsocial.core.backend import PLAIN
from jaxsocial.graph import Scale
from jaxsocial.layers.operator_layers import ClipGraphs, MultiScaleOperator
from jaxsocial.operators import OPERATORS
from jaxsocial.operators.adapter import Operator
from jaxsocial.operators.common import blank_attrs
from tests.graph.properties import WIDTH, assert_ignores_padding_and_order
from tests.graph.reference import float32, random_like


# Between them, these use every method of a graph. `check_operator` covers the others.
@pytest.mark.parametrize("name", ["gcn", "transformer", "chebyshev", "pna"])
def test_padding_and_order_change_no_built_in_operator(name):
    operator = Operator(OPERATORS[name](), WIDTH)
    params = float32(random_like(jax.eval_shape(operator.init, jax.random.key(0))["params"]))
    layers = MultiScaleOperator(operator, 1, (Scale(2, 1),), None, PLAIN)

    def apply(x, band, mask):
        graphs = ClipGraphs(band[None], mask[None], blank_attrs(1, *mask.shape))
        return layers.apply({"params": {"layer0_scale0": params}}, x[None], graphs).states[0]

    assert_ignores_padding_and_order(apply)
