"""Turns the operator that a config names into checked, pure functions of one piece of a clip."""

import inspect
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.core import DenyList
from flax.traverse_util import flatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxsocial.core.backend import PORTABLE
from jaxsocial.errors import UserError
from jaxsocial.graph.message_passing import POOLED
from jaxsocial.graph.windows import zero_outside
from jaxsocial.operators import OPERATORS
from jaxsocial.operators.analysis import TRACED_FRAMES, count_hops, values_per_entry
from jaxsocial.operators.common import NODE_ATTRS, MessagePassing, Nodes, blank_attrs
from jaxsocial.operators.forms import DenseForm, EdgeForm, Form, JraphForm, Piece
from jaxsocial.operators.interception import adapted_layers
from jaxsocial.plugins.modules import blamed, find_class, instantiate, parameters_of
from jaxsocial.plugins.source import Sources

KEY = "model.operator"
SIGNATURES: dict[type[Form], str] = {
    EdgeForm: "(x, graph)",
    DenseForm: "(x, adjacency, mask)",
    JraphForm: "a jraph GraphsTuple",
}
Variables = dict[str, PyTree]  # `params`, and `batch_stats` if it has any


class Output(NamedTuple):
    """What an operator gives for one piece."""

    nodes: Nodes  # zeros for the nodes that do not count
    losses: dict[str, tuple[Float[Array, ""], Float[Array, ""]]]  # a weighted sum, and its weight
    edges: Float[Array, "frames slots slots"] | None  # the mean of the edge weights that it sowed
    batch_stats: PyTree


class Operator:
    """An operator of any form, as pure functions of its variables.

    Making one traces it, in training and outside, and raises `UserError` if that fails.

    Attributes:
        name: of its class.
        form: how it takes a piece.
        declared_hops: its `hops`, or None.
        halo: in multiples of the graph's reach, how many frames away an output can depend on
            anything. None means any distance, and the operator then gets whole windows.
        edge_width: the most values that it computes for an edge.
        uses_train: whether it computes anything else in training than outside.
        has_batch_stats: whether it has an `nn.BatchNorm`.
        joins_pieces: whether it may run on the pieces of many clips as on a single one.
    """

    def __init__(
        self, module: nn.Module, width: int, dtype: DTypeLike = jnp.float32, built_features: int = 0
    ) -> None:
        """`built_features` is the number of edge features that a builder adds."""
        self.module, self.name = module, type(module).__name__
        self.form, self._asked = _form_of(module)
        self.declared_hops = _declared_hops(module)
        self._blank = partial(_blank_inputs, self.form, width, dtype, built_features)
        self._fails = f"{KEY}: {self.name} fails on {SIGNATURES[self.form]}"
        with blamed(self._fails):
            self._analyse()

    def init(self, key: Array) -> Variables:
        """Returns the initial variables."""
        x, form = self._blank(2)  # so that weights for each node fail when they meet a longer piece
        with adapted_layers(form, (), False) as batch_norms:
            rngs = {"params": key, "dropout": key}
            variables = self.module.init(rngs, *form.arguments(x), **self._optional(form, True))
        for path in flatten_dict(variables.get("batch_stats", {})):
            if path[:-1] not in batch_norms:
                raise ValueError(
                    f"only nn.BatchNorm, outside nn.jit, may keep batch_stats: {'/'.join(path)}."
                )
        _check_collections(variables)
        return {name: variables.get(name, {}) for name in ("params", "batch_stats")}

    def apply(
        self,
        variables: Variables,
        x: Nodes,
        form: Form,
        key: Array | None = None,
        axes: tuple[str, ...] = (),
        is_alone: bool = False,
    ) -> Output:
        """Returns the operator's output on one piece.

        Args:
            variables: from `init`.
            x: the piece's nodes, with zeros in empty slots.
            form: the piece, from `self.form.of`.
            key: for dropout. Without one, the operator is outside training.
            axes: the named axes over which pieces make up the global batch.
            is_alone: whether the piece runs by itself on a CPU, and may use custom gradients.
        """
        out, changed = self._call(variables, x, form, key, axes, is_alone)
        losses = {
            "/".join((*path, str(index))): _weighted_sum(value, form, path[-1])
            for path, sown in flatten_dict(changed.get("losses", {})).items()
            for index, value in enumerate(jax.tree.leaves(sown))
        }
        edges = [_edge_values(x, form) for x in jax.tree.leaves(changed.get("edges", {}))]
        drawn = form.within_frames(jnp.stack(edges).mean(0), x.shape[1]) if edges else None
        return Output(out, losses, drawn, changed.get("batch_stats", variables["batch_stats"]))

    def check_gradients(self) -> None:
        """Raises `UserError` unless it can be traced under `grad` and `vmap`, as in training."""

        def total(params: PyTree, x: Nodes, variables: Variables, form: Form, key: Array) -> Array:
            output = self.apply(variables | {"params": params}, x, form, key)
            return sum(
                (x.astype(jnp.float32).sum() for x in jax.tree.leaves(output)), jnp.zeros(())
            )

        def gradients(key: Array, inputs: tuple[Nodes, Form]) -> PyTree:
            variables, (x, form) = self.init(key), inputs
            return jax.grad(total, (0, 1))(variables["params"], x, variables, form, key)

        def for_two_runs(key: Array) -> PyTree:
            inputs = jax.tree.map(lambda x: jnp.stack([x, x]), self._blank())
            return jax.vmap(gradients)(jax.random.split(key), inputs)

        with blamed(self._fails):
            jax.eval_shape(for_two_runs, jax.random.key(0))

    def _call(
        self,
        variables: Variables,
        x: Nodes,
        form: Form,
        key: Array | None,
        axes: tuple[str, ...] = (),
        is_alone: bool = False,
    ) -> tuple[Nodes, Mapping[str, Any]]:
        """Returns the output, and the collections that the operator may have changed."""
        train = key is not None
        with adapted_layers(form, axes, is_alone):
            out, changed = self.module.apply(
                variables,
                *form.arguments(x),
                **self._optional(form, train),
                rngs=None if key is None else {"dropout": key},
                mutable=DenyList(["params"] if train else ["params", "batch_stats"]),
            )
        _check_collections(changed)
        return form.restore(out, x), changed

    def _optional(self, form: Form, train: bool) -> dict[str, Any]:
        return {name: train if name == "train" else form.optional[name] for name in self._asked}

    def _analyse(self) -> None:
        variables = jax.eval_shape(self.init, jax.random.key(0))
        (x, form), key = jax.eval_shape(self._blank), jax.eval_shape(jax.random.key, 0)
        self.has_batch_stats = bool(variables["batch_stats"])

        def outputs(train: bool, variables: Variables, x: Nodes, form: Form, key: Array) -> Any:
            return self._call(variables, x, form, key if train else None)

        inputs = variables, x, form, key
        traces = [jax.jit(partial(outputs, train)).trace(*inputs) for train in (True, False)]
        programs = [trace.jaxpr.jaxpr for trace in traces]
        texts = list(map(str, programs))
        self.uses_train = texts[0] != texts[1]
        edges = form.edge_weights.shape
        self.edge_width = max(values_per_entry(program, edges) for program in programs)

        losses, drawn = (
            jax.tree.leaves([trace.out_info[1].get(name) for trace in traces])
            for name in ("losses", "edges")
        )
        self.halo = None
        if self.declared_hops is not None:
            # A value of an edge may read its sender's output, which looks one edge further.
            sows_on_edges = bool(drawn) or any(loss.shape == edges for loss in losses)
            self.halo = self.declared_hops + 1 + sows_on_edges
        if self.form is EdgeForm:
            is_edge = [int(leaf.shape[:3] == edges) for leaf in jax.tree.leaves(inputs)]
            counts: list[Any] = [count_hops(program, is_edge) for program in programs]
            self.halo = self.halo if None in counts else max(counts)
        # A pooled value, or a loss that is a single number, describes its whole window.
        if any(POOLED in text for text in texts) or any(not loss.shape for loss in losses):
            self.halo = None
        self.joins_pieces = self.form is EdgeForm and self.halo is not None and not losses


def choose_operator(
    name: str,
    arguments: Mapping[str, Any],
    sources: Sources,
    width: int,
    dtype: DTypeLike,
    built_features: int = 0,
) -> Operator:
    """Returns the operator that `model.operator` and `model.operator_args` name."""
    module_class: Any = find_class(KEY, name, OPERATORS, sources)
    return _operator(module_class, tuple(arguments.items()), width, np.dtype(dtype), built_features)


@lru_cache  # a network is built anew for every trace
def _operator(module_class: Any, arguments: tuple[tuple[str, Any], ...], *sizes: Any) -> Operator:
    operator = Operator(instantiate(KEY, module_class, dict(arguments)), *sizes)
    operator.check_gradients()
    return operator


def _form_of(module: nn.Module) -> tuple[type[Form], list[str]]:
    """Returns the form that a module's signature has, and the optional arguments that it names."""
    forms: dict[int, type[Form]]
    optional: tuple[str, ...]
    if isinstance(module, MessagePassing):
        forms, expected, optional = {2: EdgeForm}, "(self, x, graph)", (*NODE_ATTRS, "train")
    else:
        forms, expected = (
            {3: DenseForm, 1: JraphForm},
            "(self, x, adjacency, mask) or (self, graph)",
        )
        optional = (*NODE_ATTRS, "train", "edge_features")
    required, asked = parameters_of(module, optional)
    if len(required) not in forms:
        hint = ""
        if len(required) == 2:
            hint = " For (x, graph), subclass jaxsocial.operators.MessagePassing."
        raise UserError(
            f"{KEY}: {type(module).__name__}.__call__ must take {expected}, then any of "
            f"{', '.join(optional)}. It takes ({', '.join(required)}).{hint}"
        )
    return forms[len(required)], asked


def _declared_hops(module: nn.Module) -> int | None:
    name = type(module).__name__
    # A subclass may look further than its parent, so it inherits no promise.
    if "hops" not in {*vars(type(module)), *inspect.get_annotations(type(module))}:
        return None
    with blamed(f"{KEY}: {name}.hops"):
        hops = module.hops
    if hops is not None and (type(hops) is not int or hops < 0):
        raise UserError(
            f"{KEY}: {name}.hops is {hops!r}. Make it a whole number from 0, or None for any "
            "distance."
        )
    return hops


def _check_collections(variables: Mapping[str, Any]) -> None:
    """Refuses whatever an operator stores or sows that would have no effect."""
    for collection, tree in variables.items():
        paths = ["/".join(path) for path in flatten_dict(tree)]
        if collection == "intermediates":  # Flax's place for values that are only looked at
            paths = [path for path in paths if "loss" in path.lower()]
        if paths and collection not in ("params", "batch_stats", "losses", "edges"):
            raise ValueError(
                f"'{paths[0]}' in the collection '{collection}' would be dropped. Sow a loss into "
                "'losses', and weights of edges into 'edges'."
            )


def _weighted_sum(value: Array, form: Form, name: str) -> tuple[Array, Array]:
    """Returns a sown loss's weighted sum over the piece's real nodes or edges, and its weight."""
    has_nodes = form.node_weights.any().astype(jnp.float32)
    by_shape = {x.shape: x for x in (form.edge_weights, form.node_weights, has_nodes)}
    if jnp.shape(value) not in by_shape:
        raise ValueError(
            f"the loss '{name}' must be one number, or one for each node or each edge, and has the "
            f"shape {jnp.shape(value)}. Take the mean of its features, and sow outside nn.scan."
        )
    weights = by_shape[jnp.shape(value)]
    return (zero_outside(weights > 0, jnp.asarray(value)) * weights).sum(), weights.sum()


def _edge_values(value: Array, form: Form) -> Array:
    """Returns sown weights as one number for each edge."""
    edges = form.edge_weights.shape
    if edges not in (value.shape, value.shape[:-1]):
        raise ValueError(
            f"'edges' takes a weight for each edge, or for each edge and head: a shape of {edges}, "
            f"and not {value.shape}."
        )
    return value.astype(jnp.float32).reshape(*edges, -1).mean(-1)


def _blank_inputs(
    form: type[Form], width: int, dtype: DTypeLike, built_features: int, frames: int = TRACED_FRAMES
) -> tuple[Nodes, Form]:
    """Returns a piece of zeros, in which arrays of nodes and of edges have different shapes."""
    shape = (frames, 3)
    band = jnp.zeros((*shape, 3, 3))
    built = jnp.zeros((*band.shape, built_features)) if built_features else None
    piece = Piece(band, built, jnp.ones(shape, bool), blank_attrs(*shape), jnp.ones(frames))
    return jnp.zeros((*shape, width), dtype), form.of(piece, 2, dtype, PORTABLE)
