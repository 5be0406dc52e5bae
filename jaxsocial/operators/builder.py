"""Turns the graph builder that a config names into checked, pure functions of one clip."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PyTree

from jaxsocial.errors import UserError
from jaxsocial.graph.windows import Adjacency, zero_outside
from jaxsocial.operators.common import NODE_ATTRS, NodeAttrs, Nodes, blank_attrs
from jaxsocial.plugins.modules import blamed, find_class, instantiate, parameters_of
from jaxsocial.plugins.source import Sources

KEY = "model.builder"
OPTIONAL = (*NODE_ATTRS, "band")  # `band` is the person-object graph
ClipMask = Bool[Array, "frames slots"]


class PersonObject(nn.Module):
    """The default builder, which returns MSGRM's person-object graph unchanged."""

    def __call__(self, x: Nodes, mask: ClipMask, band: Adjacency) -> Adjacency:
        return band


BUILDERS = {"person_object": PersonObject}


class Builder:
    """A graph builder, as pure functions of its parameters.

    Making one traces it, as training would, and raises `UserError` for what cannot be trained.

    Attributes:
        features: how many features it gives each edge.
    """

    def __init__(
        self, module: nn.Module, clip: tuple[int, ...], reach: int, dtype: DTypeLike
    ) -> None:
        """`clip` is the number of frames and of slots, and the width."""
        self.module, self._clip, self._reach, self._dtype = module, clip, reach, dtype
        name, (required, self._asked) = type(module).__name__, parameters_of(module, OPTIONAL)
        if len(required) != 2:
            raise UserError(
                f"{KEY}: {name}.__call__ must take (self, x, mask), then any of "
                f"{', '.join(OPTIONAL)}. It takes ({', '.join(required)})."
            )

        def total(params: PyTree, *clip: Any) -> tuple[Array, Array | None]:
            adjacency, features = self.apply(params, *clip)
            return adjacency.sum(), features

        def gradients(key: Array) -> PyTree:
            return jax.grad(total, (0, 1), has_aux=True)(self.init(key), *self._blank_clip())

        with blamed(f"{KEY}: {name} fails on (x, mask)"):
            _, features = jax.eval_shape(
                jax.vmap(gradients), jax.ShapeDtypeStruct((2, 2), "uint32")
            )
        self.features = 0 if features is None else features.shape[-1]

    def init(self, key: Array) -> PyTree:
        """Returns the initial parameters."""
        x, mask, attrs = self._blank_clip()
        variables = self.module.init(key, x, mask, **self._masked(attrs, mask))
        if others := sorted(variables.keys() - {"params"}):
            raise ValueError(f"a builder can keep only params, and '{others[0]}' would be dropped.")
        return variables.get("params", {})

    def apply(
        self, params: PyTree, x: Nodes, mask: ClipMask, attrs: NodeAttrs
    ) -> tuple[Adjacency, Float[Array, "*adjacency features"] | None]:
        """Returns the clip's band or dense adjacency, and any features of its edges."""
        out: Any = self.module.apply({"params": params}, x, mask, **self._masked(attrs, mask))
        out, features = out if isinstance(out, tuple) and len(out) == 2 else (out, None)
        (frames, slots), shape = mask.shape, tuple(getattr(out, "shape", ()))
        is_band = len(shape) == 4 and shape == (frames, slots, shape[2], slots) and shape[2] % 2
        if not is_band and shape != (mask.size, mask.size):
            raise ValueError(
                f"it must return a band ({frames}, {slots}, 2 * reach + 1, {slots}) or a dense "
                f"adjacency ({mask.size}, {mask.size}), and gave {shape or type(out).__name__}."
            )
        if features is None:
            return jnp.asarray(out, jnp.float32), None
        if jnp.shape(features)[:-1] != shape:
            raise ValueError(
                f"its edge features must have the graph's shape, {shape}, and one more axis. They "
                f"have {jnp.shape(features)}."
            )
        return jnp.asarray(out, jnp.float32), jnp.asarray(features, jnp.float32)

    def _masked(self, attrs: NodeAttrs, mask: ClipMask) -> dict[str, Any]:
        """Returns the attributes that the builder asks for, with zeros in empty slots."""
        return {name: zero_outside(mask, attrs[name]) for name in self._asked}

    def _blank_clip(self) -> tuple[Nodes, ClipMask, NodeAttrs]:
        frames, slots, _ = self._clip
        band = jnp.zeros((frames, slots, 2 * self._reach + 1, slots))
        attrs = blank_attrs(frames, slots) | {"band": band}
        return jnp.zeros(self._clip, self._dtype), jnp.ones((frames, slots), bool), attrs


def choose_builder(
    name: str,
    arguments: Mapping[str, Any],
    sources: Sources,
    clip: tuple[int, ...],
    reach: int,
    dtype: DTypeLike,
) -> Builder:
    """Returns the builder that `model.builder` and `model.builder_args` name."""
    module_class: Any = find_class(KEY, name, BUILDERS, sources)
    return _builder(module_class, tuple(arguments.items()), clip, reach, np.dtype(dtype))


@lru_cache  # a network is built anew for every trace
def _builder(module_class: Any, arguments: tuple[tuple[str, Any], ...], *sizes: Any) -> Builder:
    return Builder(instantiate(KEY, module_class, dict(arguments)), *sizes)
