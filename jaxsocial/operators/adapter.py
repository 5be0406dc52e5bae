"""Turns the operator or the graph builder that a config names into checked, pure functions."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PyTree

from jaxsocial.errors import UserError
from jaxsocial.graph import to_graphs_tuple
from jaxsocial.graph.windows import Adjacency
from jaxsocial.operators import GCN, OPERATORS
from jaxsocial.operators.common import NODE_ATTRS, Edges, Features, Mask, NodeAttrs, blank_attrs
from jaxsocial.plugins.modules import blamed, find_class, instantiate, parameters_of
from jaxsocial.plugins.source import Sources

ClipFeatures = Float[Array, "frames slots width"]
ClipMask = Bool[Array, "frames slots"]


class PersonObject(nn.Module):
    """The default builder, which returns MSGRM's person-object graph unchanged."""

    def __call__(self, x: ClipFeatures, mask: ClipMask, band: Adjacency) -> Adjacency:
        return band


BUILDERS = {"person_object": PersonObject}


class _Adapter:
    """A user's Flax module, with its signature checked."""

    key: ClassVar[str]  # in the config
    signatures: ClassVar[dict[int, str]]  # that `__call__` may have, by number of arguments
    optional: ClassVar[tuple[str, ...]]  # further arguments that it may name
    default: ClassVar[type[nn.Module]]  # which the model runs without an adapter

    def __init__(self, module: nn.Module) -> None:
        self.module, self.name = module, type(module).__name__
        self.required, self.attr_names = parameters_of(module, self.optional)
        if len(self.required) not in self.signatures:
            raise UserError(
                f"{self.key}: {self.name}.__call__ must take "
                f"{' or '.join(self.signatures.values())}, then any of "
                f"{', '.join(self.optional)}. It takes ({', '.join(self.required)})."
            )

    def _trace_training(
        self,
        init: Callable[[Array], PyTree],
        apply: Callable[..., Array],
        blank_inputs: Callable[[], tuple[Any, ...]],
        described: str,
    ) -> None:
        """Traces the module under `grad` and `vmap`, as training does, and computes nothing."""

        def loss(params: PyTree, *inputs: Any) -> Array:
            return apply(params, *inputs).astype(jnp.float32).sum()

        def gradients(key: Array) -> PyTree:
            return jax.grad(loss, (0, 1))(init(key), *blank_inputs())

        with blamed(f"{self.key}: {self.name} fails on {described}"):
            jax.eval_shape(jax.vmap(gradients), jax.ShapeDtypeStruct((2, 2), jnp.uint32))


class Operator(_Adapter):
    """A dense or a jraph operator, as pure functions of its parameters on one window.

    Attributes:
        hops: how many edges away the operator looks, or None for any distance.
        attr_names: the node attributes that it asks for.
    """

    key = "model.operator"
    signatures: ClassVar = {3: "(self, x, adjacency, mask)", 1: "(self, graph)"}
    optional = NODE_ATTRS
    default = GCN

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.takes_graph = len(self.required) == 1
        # A subclass may look further than its parent, so it inherits no promise.
        declared = "hops" in {*vars(type(module)), *inspect.get_annotations(type(module))}
        with blamed(f"{self.key}: {self.name}.hops"):
            self.hops: int | None = module.hops if declared else None
        if self.hops is not None and (type(self.hops) is not int or self.hops < 0):
            raise UserError(
                f"{self.key}: {self.name}.hops is {self.hops!r}. Make it a whole number from 0, or "
                "None for any distance."
            )

    def init(self, key: Array, width: int, dtype: DTypeLike = jnp.float32) -> PyTree:
        """Returns initial parameters for features of `width`."""
        variables, _ = self._call(partial(self.module.init, key), *_blank_graph(2, width, dtype))
        return variables.get("params", {})

    def apply(
        self,
        params: PyTree,
        x: Features,
        adjacency: Edges,
        mask: Mask,
        attrs: NodeAttrs,
        bandwidth: int | None = None,
    ) -> Features:
        """Returns the operator's output for each node.

        `bandwidth` is how far apart linked nodes can be, which saves a jraph operator edge slots.
        """
        method = partial(self.module.apply, {"params": params})
        out, positions = self._call(method, x, adjacency, mask, attrs, bandwidth)
        if self.takes_graph and isinstance(out, jraph.GraphsTuple):
            out = out.nodes
        nodes = len(x) + 1 if self.takes_graph else len(x)  # jraph has a padding node
        shape = (nodes, x.shape[1])
        if getattr(out, "shape", None) != shape:
            got = getattr(out, "shape", type(out).__name__)
            raise ValueError(f"it must return its input's [nodes, width], {shape}, and gave {got}.")
        return out[positions] if self.takes_graph else out

    def check(self, width: int, dtype: DTypeLike) -> None:
        """Raises `UserError` if the operator cannot be trained on features of `width`."""
        self._trace_training(
            partial(self.init, width=width, dtype=dtype),
            self.apply,
            partial(_blank_graph, 5, width, dtype),
            "a jraph GraphsTuple" if self.takes_graph else "(x, adjacency, mask)",
        )

    def _call(
        self,
        method: Callable[..., Any],
        x: Features,
        adjacency: Edges,
        mask: Mask,
        attrs: NodeAttrs,
        bandwidth: int | None = None,
    ) -> tuple[Any, Array | None]:
        """Returns what `method` gives, and each node's position in the `GraphsTuple`, if any."""
        attrs = {name: attrs[name] for name in self.attr_names}
        if not self.takes_graph:
            return method(x, adjacency, mask, **attrs), None
        # Empty slots move into the padding graph, so that jraph's masks and sums leave them out.
        graph, filled = to_graphs_tuple(x, adjacency, mask, bandwidth=bandwidth), mask.sum()
        order = jnp.argsort(~jnp.append(mask, False), stable=True)
        positions = jnp.argsort(order)
        graph = graph._replace(
            nodes=graph.nodes[order],
            senders=positions[graph.senders],
            receivers=positions[graph.receivers],
            n_node=jnp.stack([filled, len(order) - filled]),
        )
        attrs = jax.tree.map(lambda v: v.at[order].get(mode="fill", fill_value=0), attrs)
        return method(graph, **attrs), positions[:-1]


class Builder(_Adapter):
    """A graph builder, as pure functions of its parameters on one whole clip."""

    key = "model.builder"
    signatures: ClassVar = {2: "(self, x, mask)"}
    optional = (*NODE_ATTRS, "band")  # `band` is the person-object graph
    default = PersonObject

    def init(self, key: Array, shape: tuple[int, ...], reach: int, dtype: DTypeLike) -> PyTree:
        """Returns initial parameters for clips of `shape`: frames, slots and width."""
        x, mask, attrs = _blank_clip(shape, reach, dtype)
        return self.module.init(key, x, mask, **self._masked(attrs, mask)).get("params", {})

    def apply(self, params: PyTree, x: ClipFeatures, mask: ClipMask, attrs: NodeAttrs) -> Adjacency:
        """Returns the clip's graph in float32, as a band or a dense adjacency."""
        out = self.module.apply({"params": params}, x, mask, **self._masked(attrs, mask))
        (frames, slots), shape = mask.shape, tuple(getattr(out, "shape", ()))
        is_band = len(shape) == 4 and shape == (frames, slots, shape[2], slots) and shape[2] % 2
        if not is_band and shape != (mask.size, mask.size):
            raise ValueError(
                f"it must return a band ({frames}, {slots}, 2 * reach + 1, {slots}) or a dense "
                f"adjacency ({mask.size}, {mask.size}), and gave {shape or type(out).__name__}."
            )
        return jnp.asarray(out, jnp.float32)

    def check(self, shape: tuple[int, ...], reach: int, dtype: DTypeLike) -> None:
        """Raises `UserError` if the builder cannot be trained on clips of `shape`."""
        self._trace_training(
            partial(self.init, shape=shape, reach=reach, dtype=dtype),
            self.apply,
            partial(_blank_clip, shape, reach, dtype),
            "(x, mask)",
        )

    def _masked(self, attrs: NodeAttrs, mask: ClipMask) -> dict[str, Any]:
        """Returns the attributes that the builder asks for, with zeros in empty slots."""
        return {
            name: jnp.where(jnp.expand_dims(mask, range(2, attrs[name].ndim)), attrs[name], 0)
            for name in self.attr_names
        }


def choose_operator(
    name: str,
    arguments: Mapping[str, Any],
    sources: Sources,
    clip: tuple[int, ...],
    dtype: DTypeLike,
) -> Operator | None:
    """Returns the checked operator for clips of shape `clip`, or None for the GCN's shortcut."""
    module_class: Any = find_class(Operator.key, name, OPERATORS, sources)
    return _checked(Operator, module_class, tuple(arguments.items()), clip[-1], jnp.dtype(dtype))


def choose_builder(
    name: str,
    arguments: Mapping[str, Any],
    sources: Sources,
    clip: tuple[int, ...],
    reach: int,
    dtype: DTypeLike,
) -> Builder | None:
    """Returns the checked builder for clips of shape `clip`, or None for the paper's graph."""
    module_class: Any = find_class(Builder.key, name, BUILDERS, sources)
    return _checked(Builder, module_class, tuple(arguments.items()), clip, reach, jnp.dtype(dtype))


@lru_cache  # a network is built anew for every trace
def _checked(
    adapter_class: type[Operator | Builder],
    module_class: Any,
    arguments: tuple[tuple[str, Any], ...],
    *sizes: Any,
) -> Any:
    adapter = adapter_class(instantiate(adapter_class.key, module_class, dict(arguments)))
    if module_class is adapter_class.default:
        return None
    adapter.check(*sizes)
    return adapter


def _blank_graph(
    nodes: int, width: int, dtype: DTypeLike
) -> tuple[Features, Edges, Mask, NodeAttrs]:
    x = jnp.zeros((nodes, width), dtype)
    return x, jnp.eye(nodes), jnp.ones(nodes, bool), blank_attrs(nodes)


def _blank_clip(
    shape: tuple[int, ...], reach: int, dtype: DTypeLike
) -> tuple[ClipFeatures, ClipMask, NodeAttrs]:
    frames, slots, _ = shape
    attrs = blank_attrs(frames, slots) | {"band": jnp.zeros((frames, slots, 2 * reach + 1, slots))}
    return jnp.zeros(shape, dtype), jnp.ones((frames, slots), bool), attrs
