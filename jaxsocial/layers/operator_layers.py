"""Layers of any graph operator in sliding windows, and the layer of a graph builder."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Float32, PyTree, UInt32

from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.graph import windows
from jaxsocial.graph.band import reach_of
from jaxsocial.graph.edge_layout import EdgeLayout
from jaxsocial.graph.message_passing import KEPT
from jaxsocial.graph.pieces import Pieces, repeated, shared_pieces, whole_windows
from jaxsocial.graph.windows import (
    Scale,
    cut_frames,
    cut_graph,
    cut_mask,
    cut_nodes,
    sum_pieces,
    zero_outside,
)
from jaxsocial.layers.multi_scale import Graphs, NodeMask, Nodes, param_name
from jaxsocial.operators.adapter import Operator, Output, Variables
from jaxsocial.operators.builder import Builder
from jaxsocial.operators.common import NodeAttrs
from jaxsocial.operators.forms import EdgeForm, Form, Piece

# The most values in one array of a piece's edges. A CPU takes pieces one by one, so that these
# arrays stay in its cache. Half as many were no faster, and twice as many were slower.
PIECE_VALUES = 1_400_000
MIN_VALUES_ALONE = 100_000  # smaller pieces run faster all at once
_PIECES = "pieces"  # the axis over which batch statistics are summed
_DROPOUT_STREAM = 200


class ClipGraphs(NamedTuple):
    """The graphs of a batch."""

    adjacency: Graphs
    mask: NodeMask
    attrs: NodeAttrs
    built_features: Float[Array, "batch ... features"] | None = None  # a builder's, for each edge


class Mode(NamedTuple):
    """Whether an operator trains, and what it needs if it does."""

    train: bool | Bool[Array, ""] = False
    seed: UInt32[Array, " batch"] | None = None
    axis: str | None = None  # the mesh axis along which devices divide the batch


class Reasoned(NamedTuple):
    """What the layers give."""

    states: Nodes
    # Of each sown loss: each clip's mean, and its weight in the mean over the global batch.
    losses: dict[str, tuple[Float32[Array, " batch"], Float32[Array, " batch"]]]
    edges: Float32[Array, "batch frames slots slots"] | None  # the last layer's sown weights


class MultiScaleOperator(nn.Module):
    """Layers of mean_scales mean_windows ReLU(operator), with weights for each layer and scale.

    Attributes:
        people: given if the graph lies within the person-object graph with so many people's slots.
    """

    operator: Operator
    layers: int
    scales: tuple[Scale, ...]
    people: int | None = None
    backend: Backend = PORTABLE

    @nn.compact
    def __call__(self, x: Nodes, graphs: ClipGraphs, mode: Mode = Mode()) -> Reasoned:  # noqa: B008
        plans = [self._plan(scale, graphs) for scale in self.scales]
        forms = [self._forms(pieces, graphs, x.dtype) for pieces in plans]
        losses, edges = {}, None
        for layer in range(self.layers):
            states, drawn = [], []
            for scale, (pieces, form) in enumerate(zip(plans, forms, strict=True)):
                name, stream = param_name(layer, scale), layer * len(plans) + scale
                nodes = _for_batch(cut_frames, pieces, x)
                output = self._apply(name, nodes, form, mode, stream)
                merge = partial(_for_batch, sum_pieces, pieces)
                states.append(merge(output.nodes))
                if output.edges is not None:
                    drawn.append(merge(output.edges))
                for loss, (totals, weights) in output.losses.items():
                    mean = totals.sum(1) / jnp.maximum(weights.sum(1), 1e-6)
                    losses[f"{name}/{loss}"] = mean / len(plans), weights.sum(1)
            x, edges = _mean(states), _mean(drawn) if drawn else None
        return Reasoned(x, losses, edges)

    @nn.nowrap
    def _plan(self, scale: Scale, graphs: ClipGraphs) -> Pieces:
        operator, (_, frames, slots) = self.operator, graphs.mask.shape
        if operator.halo is None or graphs.adjacency.ndim == 3:
            return whole_windows(scale.spans(frames))
        reach = reach_of(graphs.adjacency)
        if operator.form is not EdgeForm:
            return windows.dense_pieces(scale, frames, slots, operator.halo * reach)
        layout = EdgeLayout(slots, self.people or slots, reach)
        length = PIECE_VALUES // (layout.people * layout.columns * operator.edge_width)
        return shared_pieces(scale.spans(frames), operator.halo * reach, length)

    @nn.nowrap
    def _forms(self, pieces: Pieces, graphs: ClipGraphs, dtype: Any) -> Form:
        """Returns each clip's pieces as the operator takes them, stacked as `[batch, pieces]`."""

        def of_clip(clip: ClipGraphs) -> Form:
            cut = partial(cut_graph, pieces, mask=clip.mask)
            built = clip.built_features
            stacked = Piece(
                cut(clip.adjacency),
                None if built is None else jax.vmap(cut, -1, -1)(built),
                cut_mask(pieces, clip.mask),
                {name: cut_nodes(pieces, x, clip.mask) for name, x in clip.attrs.items()},
                jnp.asarray(pieces.weight),
            )
            arrange = partial(self.operator.form.of, people=self.people, dtype=dtype)
            return jax.vmap(partial(arrange, backend=self.backend))(stacked)

        return jax.vmap(of_clip)(graphs)

    @nn.nowrap
    def _apply(self, name: str, nodes: Array, form: Form, mode: Mode, stream: int) -> Output:
        """Applies the weights called `name` to all pieces, and updates their batch statistics."""
        operator = self.operator
        variables = {"params": self.param(name, lambda key: operator.init(key)["params"])}
        if operator.has_batch_stats:
            initial = partial(operator.init, jax.random.key(0))
            stats = self.variable("batch_stats", name, lambda: initial()["batch_stats"])
        variables["batch_stats"] = stats.value if operator.has_batch_stats else {}

        run = partial(_run_pieces, operator, self.backend, variables, nodes, form, mode.axis)
        if mode.train is False or mode.seed is None or not operator.uses_train:
            return run(None)
        train = partial(run, _dropout_keys(mode.seed, stream, nodes.shape[1]))
        output = train() if mode.train is True else _either(mode.train, train, partial(run, None))
        if operator.has_batch_stats and not self.is_initializing():
            stats.value = output.batch_stats
        return output


def _mean(arrays: list[Array]) -> Array:
    total = sum((x.astype(jnp.float32) for x in arrays[1:]), arrays[0].astype(jnp.float32))
    return (total / len(arrays)).astype(arrays[0].dtype)


def _for_batch(function: Callable[..., Array], pieces: Pieces, *arrays: Array) -> Array:
    """Cuts or merges all clips as one long clip. Under `vmap`, XLA would transpose them first."""
    batch = len(arrays[0])
    out = function(repeated(pieces, batch), *_merge_axes(arrays))
    return out.reshape(batch, -1, *out.shape[1:])


def _either(is_training: Array, train: Any, infer: Any) -> Output:
    """Chooses at run time. A loss that only one of the two sows has no weight in the other."""
    shapes = jax.eval_shape(infer).losses | jax.eval_shape(train).losses
    zeros = jax.tree.map(jnp.zeros_like, shapes)

    def with_all_losses(branch: Any) -> Output:
        output = branch()
        return output._replace(losses=zeros | output.losses, edges=None)

    return lax.cond(is_training, partial(with_all_losses, train), partial(with_all_losses, infer))


def _dropout_keys(seed: UInt32[Array, " batch"], stream: int, pieces: int) -> Array:
    def of_clip(seed: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(seed), _DROPOUT_STREAM + stream)
        return jax.random.split(key, pieces)

    return jax.vmap(of_clip)(seed)


def _run_pieces(
    operator: Operator,
    backend: Backend,
    variables: Variables,
    nodes: Float[Array, "batch pieces frames slots width"],
    form: Form,
    axis: str | None,
    keys: Array | None,
) -> Output:
    """Applies an operator to each piece. All but the batch statistics begin `[batch, pieces]`."""
    inputs = _merge_axes((nodes, form, keys))
    node_values = math.prod(nodes.shape[2:])
    values = max(math.prod(form.edge_weights.shape[2:]) * operator.edge_width, node_values)
    has_messages = values > 2 * node_values and len(inputs[0]) * values > PIECE_VALUES
    is_cpu, needs_all = backend.platform == "cpu", operator.has_batch_stats and keys is not None
    can_join = operator.joins_pieces and keys is None
    in_turn = is_cpu and values >= MIN_VALUES_ALONE and not needs_all
    in_turn = in_turn and (has_messages or not can_join)
    is_alone = is_cpu and backend.custom_gradients and (in_turn or can_join)
    axes = (_PIECES, axis) if axis else (_PIECES,)

    def apply(x: Array, form: Form, key: Array | None) -> Output:
        out = operator.apply(variables, zero_outside(form.slot_mask, x), form, key, axes, is_alone)
        weight = form.frame_weights[:, None, None]
        is_cut_off = checkpoint_name(out.nodes <= 0, KEPT)  # by the ReLU, which lets NaN through
        nodes = jnp.where(is_cut_off, 0, out.nodes * weight).astype(x.dtype)
        return out._replace(nodes=nodes, edges=None if out.edges is None else out.edges * weight)

    if has_messages:  # so that the backward pass need not keep those of all layers
        policy = jax.checkpoint_policies.save_only_these_names(KEPT)
        apply = jax.checkpoint(apply, policy=policy, prevent_cse=not in_turn)
    leading: tuple[int, ...] = nodes.shape[:2]
    if in_turn:
        output = lax.map(lambda piece: apply(*piece), inputs)
    elif can_join:  # no edge leaves a piece, so together they are one long one
        output, leading = apply(*_merge_axes(inputs)), nodes.shape[:3]
    else:
        output = jax.vmap(apply, axis_name=_PIECES)(*inputs)
    stats = variables["batch_stats"]
    if needs_all:  # every piece has the same
        stats = jax.tree.map(lambda x: x[0], output.batch_stats)
    output = output._replace(batch_stats=None)
    output = jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), output)
    return output._replace(batch_stats=stats)


def _merge_axes(tree: PyTree) -> PyTree:
    """Makes one axis of the first two."""
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), tree)


class BuiltGraph(nn.Module):
    """Replaces the person-object graph of each clip by a builder's."""

    builder: Builder

    @nn.compact
    def __call__(self, x: Nodes, graphs: ClipGraphs) -> ClipGraphs:
        build = partial(self.builder.apply, self.param("weights", self.builder.init))
        attrs: PyTree = graphs.attrs | {"band": graphs.adjacency}
        adjacency, features = jax.vmap(build)(x, graphs.mask, attrs)
        return graphs._replace(adjacency=adjacency, built_features=features)
