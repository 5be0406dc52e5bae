import jax
import pytest

from jaxsocial.graph import Scale, sliding_windows
from jaxsocial.operators import OPERATORS
from jaxsocial.operators.adapter import Operator
from tests.graph.properties import WIDTH, assert_ignores_padding_and_order
from tests.graph.reference import float32, random_like


@pytest.mark.parametrize("name", OPERATORS)
def test_padding_and_order_change_no_built_in_operator(name):
    operator = Operator(OPERATORS[name]())
    shapes = jax.eval_shape(lambda: operator.init(jax.random.key(0), WIDTH))
    params = jax.device_put(float32(random_like(shapes)))

    def apply(x, adjacency, mask):
        return operator.apply(params, x, adjacency, mask, {})

    assert_ignores_padding_and_order(
        lambda *clip: sliding_windows(apply, *clip, scale=Scale(2, 1), hops=operator.hops)
    )
