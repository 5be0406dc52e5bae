"""Reads from an operator's traced program how far it looks, and how large its arrays are."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxsocial.graph.message_passing import SCOPE, SENT

# The length of the piece that is traced. A prime, so that no other axis is mistaken for it.
TRACED_FRAMES = 11

# These keep frames apart, provided that frames are the first axis of their operands and results.
_FRAMEWISE = frozenset(
    """
    abs acos add add_any and argmax argmin asin asinh atan atan2 broadcast_in_dim ceil clamp
    concatenate convert_element_type copy cos div dot_general eq erf erf_inv erfc exp exp2 expm1
    floor ge gt integer_pow is_finite le log log1p logistic lt max min mul name ne neg not or pow
    reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape round rsqrt
    select_n sign sin slice split sqrt square squeeze stack stop_gradient sub tan tanh tile
    transpose unstack xor bitcast_convert_type random_bits shift_right_logical
    """.split()  # noqa: SIM905 (a list of so many would fill a page)
)
_CALLS = {"jit", "pjit", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat", "remat2"}


class _CrossesFramesError(Exception):
    """An operation might combine frames other than along edges."""


def count_hops(jaxpr: Jaxpr, of_inputs: Sequence[int]) -> int | None:
    """Returns how many edges away the outputs of a `MessagePassing` can depend on anything.

    That includes degrees. It is None unless the operator provably combines frames only through its
    graph's methods.

    Args:
        jaxpr: the operator, traced on a piece of `TRACED_FRAMES`.
        of_inputs: the same number for each input: 1 for values of edges, and else 0.
    """
    try:
        return max(_hops_of_outputs(jaxpr, of_inputs), default=0)
    except _CrossesFramesError:
        return None


def values_per_entry(jaxpr: Jaxpr, leading: tuple[int, ...]) -> int:
    """Returns the most values that any computed array holds for each entry of `leading` axes."""
    shapes = [_shape(var) for equation in jaxpr.eqns for var in equation.outvars]
    trailing = [shape[len(leading) :] for shape in shapes if shape[: len(leading)] == leading]
    return max(map(math.prod, trailing), default=1)


def _hops_of_outputs(jaxpr: Jaxpr, of_inputs: Sequence[int]) -> list[int]:
    hops = dict(zip(jaxpr.invars, of_inputs, strict=True))
    if any(TRACED_FRAMES in _shape(constant) for constant in jaxpr.constvars):
        raise _CrossesFramesError  # such as a table of positions

    def read(variables: Sequence[Any]) -> list[int]:
        return [0 if isinstance(var, Literal) else hops.get(var, 0) for var in variables]

    for equation in jaxpr.eqns:
        inputs, name = read(equation.invars), equation.primitive.name
        outputs = [max(inputs, default=0)] * len(equation.outvars)
        if name == "name" and equation.params["name"] == SENT:
            outputs = [inputs[0] + 1]
        elif SCOPE in str(equation.source_info.name_stack):
            pass
        elif name in _CALLS:
            called = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            outputs = _hops_of_outputs(getattr(called, "jaxpr", called), inputs)
        elif not _is_framewise(equation):
            raise _CrossesFramesError
        hops.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _is_framewise(equation: JaxprEqn) -> bool:
    inputs, outputs = list(map(_shape, equation.invars)), list(map(_shape, equation.outvars))
    if not any(TRACED_FRAMES in shape for shape in inputs + outputs):
        return True
    is_lookup = equation.primitive.name == "gather" and TRACED_FRAMES not in inputs[0]
    return (
        (equation.primitive.name in _FRAMEWISE or is_lookup)
        and not any(TRACED_FRAMES in shape[1:] for shape in inputs + outputs)
        and all(shape[:1] == (TRACED_FRAMES,) for shape in outputs)
    )


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(getattr(variable.aval, "shape", ()))
