"""Makes Flax's own layers do the right thing inside an operator, with no change to its code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.errors import InvalidRngError
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxsocial.graph.message_passing import KEPT, SCOPE
from jaxsocial.operators.forms import Form


@contextmanager
def adapted_layers(form: Form, axes: tuple[str, ...], is_alone: bool) -> Iterator[set[Any]]:
    """Adapts `nn.BatchNorm` and `nn.Dense`, and yields the paths of the batch norms that ran.

    Args:
        form: the piece that the operator is called on.
        axes: the named axes over which pieces make up the global batch.
        is_alone: whether the piece runs by itself on a CPU, and may use custom gradients.
    """
    batch_norms = set()

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope and not module.is_mutable_collection("losses"):
            object.__setattr__(module, "sow", _refuse_to_sow)  # Flax would drop the value
        if context.method_name == "__call__" and isinstance(module, nn.BatchNorm):
            batch_norms.add(module.path)
            return _batch_norm(module, call, form, axes, *args, **kwargs)
        if context.method_name == "__call__" and isinstance(module, nn.Dense):
            out = _dense(module, call, *args, **kwargs) if is_alone else call(*args, **kwargs)
            is_on_nodes = out.shape[:-1] == form.node_weights.shape
            return checkpoint_name(out, KEPT) if is_on_nodes else out
        return call(*args, **kwargs)

    try:
        with nn.intercept_methods(intercept):
            yield batch_norms
    except InvalidRngError as error:
        raise ValueError(
            'it may draw only from the stream "dropout", and only in training, as in '
            "nn.Dropout(rate, deterministic=not train)."
        ).with_traceback(error.__traceback__) from None


def _refuse_to_sow(collection: str, name: str, *args: Any, **kwargs: Any) -> bool:
    if collection != "intermediates":
        raise ValueError(f"'{name}' would be dropped. Sow it outside nn.scan and nn.vmap.")
    return False


def _batch_norm(
    module: nn.BatchNorm,
    call: Callable[..., Array],
    form: Form,
    axes: tuple[str, ...],
    x: Array,
    use_running_average: bool | None = None,
    *,
    mask: Array | None = None,
) -> Array:
    """Normalises by the statistics of the global batch's real nodes, or of its real edges."""
    by_shape = {weights.shape: weights for weights in (form.edge_weights, form.node_weights)}
    if x.shape[:-1] not in by_shape or module.axis not in (-1, x.ndim - 1):
        raise ValueError(
            f"BatchNorm needs one last axis of features for each node or edge, and got {x.shape}."
        )
    is_frozen = nn.merge_param(
        "use_running_average", module.use_running_average, use_running_average
    )
    with _set(module, "use_running_average", None):
        if is_frozen or module.is_initializing():
            return call(x, use_running_average=True)
        if not module.is_mutable_collection("batch_stats"):
            raise ValueError("outside training, BatchNorm needs use_running_average=not train.")
        weights = by_shape[x.shape[:-1]][..., None] * (True if mask is None else mask)
        batch = dict(zip(("mean", "var"), _moments(x, weights, axes), strict=True))
        running = dict(module.variables["batch_stats"])
        # Flax then applies its own formula, with the batch's statistics in place of the averages.
        for name, value in batch.items():
            module.put_variable("batch_stats", name, value)
        out = call(x, use_running_average=True)
    for name, value in batch.items():
        average = module.momentum * running[name] + (1 - module.momentum) * value
        module.put_variable("batch_stats", name, lax.stop_gradient(average))
    return out


@jax.named_scope(SCOPE)
def _moments(x: Array, weights: Array, axes: tuple[str, ...]) -> tuple[Array, Array]:
    x, leading = jnp.where(weights > 0, x.astype(jnp.float32), 0), tuple(range(x.ndim - 1))

    def total(values: Array) -> Array:
        return lax.psum((values * weights).sum(leading), axes)

    count = jnp.maximum(total(jnp.ones(())), 1e-6)
    mean = total(x) / count
    return mean, total(jnp.square(x - mean)) / count


def _dense(module: nn.Dense, call: Callable[..., Array], inputs: Array) -> Array:
    """Computes a plain float32 layer with a backward pass that suits a CPU, and any other as is."""
    is_plain = type(module) is nn.Dense and module.dot_general is module.dot_general_cls is None
    if not is_plain or not inputs.dtype == (module.dtype or inputs.dtype) == module.param_dtype:
        return call(inputs)
    params = module.variables["params"]
    out = _affine(lax.collapse(inputs, 0, inputs.ndim - 1), params["kernel"], params.get("bias"))
    return out.reshape(*inputs.shape[:-1], module.features)


@jax.custom_vjp
def _affine(x: Array, kernel: Array, bias: Array | None) -> Float[Array, "rows features"]:
    return x @ kernel if bias is None else x @ kernel + bias[None]


def _affine_backward(residuals: tuple[Array, ...], dy: Array) -> tuple[Array | None, ...]:
    """Takes products alone. XLA would transpose `dy`, and sum its rows, in far slower loops."""
    x, kernel, bias = residuals
    transposed, dy = lax.optimization_barrier((x.T, dy))
    d_bias = None if bias is None else (jnp.ones((1, len(dy))) @ dy)[0]
    return jnp.einsum("ro,io->ri", dy, kernel), transposed @ dy, d_bias


_affine.defvjp(lambda *args: (_affine(*args), args), _affine_backward)


@contextmanager
def _set(module: nn.Module, field: str, value: Any) -> Iterator[None]:
    """Sets a field of a frozen module for the length of a call."""
    before = getattr(module, field)
    object.__setattr__(module, field, value)
    try:
        yield
    finally:
        object.__setattr__(module, field, before)
