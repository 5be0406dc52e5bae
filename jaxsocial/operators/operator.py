"""Any operator, dense or jraph, as pure functions of its weights."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
from jaxtyping import Array

from jaxsocial.errors import UserError
from jaxsocial.graph import to_graphs_tuple
from jaxsocial.operators import GCN, OPERATORS
from jaxsocial.operators.edges import Edges, Features, Mask
from jaxsocial.operators.facts import FACTS, Facts, blank_facts
from jaxsocial.plugins.importer import blamed
from jaxsocial.plugins.modules import find_class, instantiate, parameters_of
from jaxsocial.plugins.source import Sources

KEY = "model.operator"


class Operator:
    def __init__(self, module: nn.Module) -> None:
        self.module, self.name = module, type(module).__name__
        required, self.facts = parameters_of(module, FACTS)
        if len(required) not in (1, 3):
            raise UserError(
                f"{KEY}: {self.name}.__call__ must take (self, x, adjacency, mask) or (self, "
                f"graph), then any of {', '.join(FACTS)}. It takes ({', '.join(required)})."
            )
        self.takes_graph = len(required) == 1
        # A subclass may look further than its parent, so it inherits no promise.
        declared = "hops" in {*vars(type(module)), *inspect.get_annotations(type(module))}
        with blamed(f"{KEY}: {self.name}.hops"):
            self.hops: int | None = module.hops if declared else None
        if self.hops is not None and (type(self.hops) is not int or self.hops < 0):
            raise UserError(
                f"{KEY}: {self.name}.hops is {self.hops!r}. Make it a whole number from 0, or "
                "None for any distance."
            )

    def init(self, key: Array, width: int, dtype: Any = jnp.float32) -> Any:
        graph = _blank_graph(2, width, dtype)
        return self._call(partial(self.module.init, key), *graph)[0].get("params", {})

    def apply(
        self,
        params: Any,
        x: Features,
        adjacency: Edges,
        mask: Mask,
        facts: Facts,
        bandwidth: int | None = None,
    ) -> Features:
        """No edge joins nodes more than `bandwidth` apart, which spares a jraph operator slots."""
        method = partial(self.module.apply, {"params": params})
        out, place = self._call(method, x, adjacency, mask, facts, bandwidth)
        if self.takes_graph and isinstance(out, jraph.GraphsTuple):
            out = out.nodes
        shape = (len(x) + self.takes_graph, x.shape[1])
        if getattr(out, "shape", None) != shape:
            got = getattr(out, "shape", type(out).__name__)
            raise ValueError(f"it must return its input's [nodes, width], {shape}, and gave {got}.")
        return out[place] if self.takes_graph else out

    def try_out(self, width: int, dtype: Any) -> None:
        """Traces all that training does with it, and computes nothing."""

        def loss(params: Any, *graph: Any) -> Array:
            return self.apply(params, *graph).astype(jnp.float32).sum()

        def gradients(key: Array) -> Any:
            graph = _blank_graph(5, width, dtype)
            return jax.grad(loss, (0, 1))(self.init(key, width, dtype), *graph)

        given = "a jraph GraphsTuple" if self.takes_graph else "(x, adjacency, mask)"
        with blamed(f"{KEY}: {self.name} fails on {given}"):
            jax.eval_shape(jax.vmap(gradients), jax.ShapeDtypeStruct((2, 2), jnp.uint32))

    def _call(
        self,
        method: Callable[..., Any],
        x: Features,
        adjacency: Edges,
        mask: Mask,
        facts: Facts,
        bandwidth: int | None = None,
    ) -> tuple[Any, Any]:
        """What `method` returns, and where each node went in the `GraphsTuple`, if there is one."""
        facts = {name: facts[name] for name in self.facts}
        if not self.takes_graph:
            return method(x, adjacency, mask, **facts), None
        # Empty slots move into the padding graph, so that jraph's masks and sums leave them out.
        graph, real = to_graphs_tuple(x, adjacency, mask, bandwidth=bandwidth), mask.sum()
        order = jnp.argsort(~jnp.append(mask, False), stable=True)
        place = jnp.argsort(order)
        graph = graph._replace(
            nodes=graph.nodes[order],
            senders=place[graph.senders],
            receivers=place[graph.receivers],
            n_node=jnp.stack([real, len(order) - real]),
        )
        facts = jax.tree.map(lambda v: v.at[order].get(mode="fill", fill_value=0), facts)
        return method(graph, **facts), place[:-1]


def choose_operator(
    name: str, arguments: Mapping[str, Any], sources: Sources, clip: tuple[int, ...], dtype: Any
) -> Operator | None:
    """The operator for clips of this shape, tried out. None for the GCN, which has a shortcut."""
    kind = find_class(KEY, name, OPERATORS, sources)
    return _tried(kind, tuple(arguments.items()), clip[-1], dtype)


@lru_cache  # a network is built anew for every trace
def _tried(kind: Any, arguments: Any, width: int, dtype: Any) -> Operator | None:
    operator = Operator(instantiate(KEY, kind, dict(arguments)))
    if kind is GCN:
        return None
    operator.try_out(width, dtype)
    return operator


def _blank_graph(nodes: int, width: int, dtype: Any) -> tuple[Features, Edges, Mask, Facts]:
    x = jnp.zeros((nodes, width), dtype)
    return x, jnp.eye(nodes), jnp.ones(nodes, bool), blank_facts(nodes)
