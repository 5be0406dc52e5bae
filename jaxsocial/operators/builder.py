"""A user's graph builder, as pure functions of its weights. It sees one whole clip."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsocial.errors import UserError
from jaxsocial.graph.windows import Adjacency
from jaxsocial.operators.facts import FACTS, Facts, blank_facts
from jaxsocial.plugins.importer import blamed
from jaxsocial.plugins.modules import find_class, instantiate, parameters_of
from jaxsocial.plugins.source import Sources

KEY = "model.builder"
OFFERED = (*FACTS, "band")  # `band` is the person-object graph

Clip = Float[Array, "frames slots width"]
ClipMask = Bool[Array, "frames slots"]


class PersonObject(nn.Module):
    """The paper's graph, unchanged."""

    def __call__(self, x: Clip, mask: ClipMask, band: Adjacency) -> Adjacency:
        return band


BUILDERS = {"person_object": PersonObject}


class Builder:
    def __init__(self, module: nn.Module) -> None:
        self.module, self.name = module, type(module).__name__
        required, self.facts = parameters_of(module, OFFERED)
        if len(required) != 2:
            raise UserError(
                f"{KEY}: {self.name}.__call__ must take (self, x, mask), then any of "
                f"{', '.join(OFFERED)}. It takes ({', '.join(required)})."
            )

    def init(self, key: Array, shape: tuple[int, ...], reach: int, dtype: Any) -> Any:
        x, mask, facts = _blank_clip(shape, reach, dtype)
        return self.module.init(key, x, mask, **self._asked(facts, mask)).get("params", {})

    def apply(self, params: Any, x: Clip, mask: ClipMask, facts: Facts) -> Adjacency:
        out: Any = self.module.apply({"params": params}, x, mask, **self._asked(facts, mask))
        (frames, slots), got = mask.shape, list(getattr(out, "shape", []))
        is_band = len(got) == 4 and got == [frames, slots, got[2], slots] and got[2] % 2 == 1
        if not is_band and got != [mask.size, mask.size]:
            gave = tuple(got) or type(out).__name__
            raise ValueError(
                f"it must return a band ({frames}, {slots}, 2 * reach + 1, {slots}) or a dense "
                f"adjacency ({mask.size}, {mask.size}), and gave {gave}."
            )
        return out.astype(jnp.float32)

    def try_out(self, shape: tuple[int, ...], reach: int, dtype: Any) -> None:
        """Traces all that training does with it, and computes nothing."""

        def gradients(key: Array) -> Any:
            params, clip = self.init(key, shape, reach, dtype), _blank_clip(shape, reach, dtype)
            return jax.grad(lambda *args: self.apply(*args).sum(), (0, 1))(params, *clip)

        with blamed(f"{KEY}: {self.name} fails on (x, mask)"):
            jax.eval_shape(jax.vmap(gradients), jax.ShapeDtypeStruct((2, 2), jnp.uint32))

    def _asked(self, facts: Facts, mask: ClipMask) -> dict[str, Any]:
        return {
            name: jnp.where(jnp.expand_dims(mask, range(2, facts[name].ndim)), facts[name], 0)
            for name in self.facts
        }


def choose_builder(
    name: str,
    arguments: Mapping[str, Any],
    sources: Sources,
    clip: tuple[int, ...],
    reach: int,
    dtype: Any,
) -> Builder | None:
    """The builder for clips of this shape, tried out. None for the paper's graph."""
    kind = find_class(KEY, name, BUILDERS, sources)
    return _tried(kind, tuple(arguments.items()), clip, reach, dtype)


@lru_cache  # a network is built anew for every trace
def _tried(kind: Any, arguments: Any, *shapes: Any) -> Builder | None:
    builder = Builder(instantiate(KEY, kind, dict(arguments)))
    if kind is PersonObject:
        return None
    builder.try_out(*shapes)
    return builder


def _blank_clip(shape: tuple[int, ...], reach: int, dtype: Any) -> tuple[Clip, ClipMask, Facts]:
    frames, slots, _ = shape
    facts = blank_facts(frames, slots) | {"band": jnp.zeros((frames, slots, 2 * reach + 1, slots))}
    return jnp.zeros(shape, dtype), jnp.ones((frames, slots), bool), facts
