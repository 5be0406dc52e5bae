"""Checks that a graph operator keeps the promises that training relies on."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxsocial.core.backend import CPU_OPTIONS, PORTABLE
from jaxsocial.errors import UserError, unknown
from jaxsocial.graph import Scale, band_to_dense, person_object_graph
from jaxsocial.graph.windows import zero_outside
from jaxsocial.layers.multi_scale import MultiScaleGCN
from jaxsocial.layers.operator_layers import ClipGraphs, MultiScaleOperator
from jaxsocial.operators import OPERATORS
from jaxsocial.operators.adapter import KEY, Operator
from jaxsocial.operators.common import blank_attrs, node_attrs
from jaxsocial.operators.forms import EdgeForm, Piece
from jaxsocial.plugins.modules import explain, find_class, instantiate
from jaxsocial.plugins.source import read_sources

CHECKS = (
    "jit",
    "padding",
    "order",
    "empty",
    "hops",
    "band",
    "train",
    "sown",
    "vmap",
    "bf16",
    "speed",
)
SLOTS = 3  # in each frame of the test graph
TIMED = (8, 32, 8)  # clips, frames and slots


@dataclass(frozen=True, repr=False)
class OperatorReport:
    """The result of `check_operator`, which is true if no check failed."""

    operator: str
    findings: dict[str, str]  # a sentence for each check that ran
    failed: tuple[str, ...]

    def __bool__(self) -> bool:
        return not self.failed

    def __repr__(self) -> str:
        lines = [
            f"  {name:<9}{'FAIL' if name in self.failed else 'ok':<6}{finding}"
            for name, finding in self.findings.items()
        ]
        return "\n".join([f"{self.operator}:", *lines])


def check_operator(
    operator: str | nn.Module | type[nn.Module],
    *,
    width: int = 32,
    checks: Sequence[str] = CHECKS,
    strict: bool = True,
) -> OperatorReport:
    """Checks an operator on small random graphs.

    Args:
        operator: a Flax module, its class, or a name that `model.operator` takes.
        width: of the nodes' features.
        checks: which of `CHECKS` to run.
        strict: whether a failed check raises the report as an `AssertionError`.

    Returns:
        A report that prints a line for each check, and is true if all passed.
    """
    if misspelt := [name for name in checks if name not in CHECKS]:
        raise unknown("check", misspelt[0], CHECKS)
    if isinstance(operator, str):
        operator = find_class(KEY, operator, OPERATORS, read_sources({KEY: operator}))
    module = instantiate(KEY, operator, {}) if isinstance(operator, type) else operator
    findings, failed = {}, []
    try:
        runner = _Checks(Operator(module, width), width)
    except UserError as error:
        if not isinstance(error.__cause__, Exception):  # a wrong signature or `hops`
            raise
        checks, findings, failed = [], {"jit": explain(error.__cause__)}, ["jit"]
    for name in (name for name in CHECKS if name in checks):
        try:
            with jax.default_matmul_precision(None if name == "speed" else "highest"):
                findings[name] = getattr(runner, name)()
        except Exception as error:
            findings[name] = str(error) if isinstance(error, _Failure) else explain(error)
            failed.append(name)
            if name == "jit":  # all the others run under jit
                break
    report = OperatorReport(type(module).__name__, findings, tuple(failed))
    if strict and failed:
        raise AssertionError(str(report))
    return report


class _Failure(Exception):
    pass


class _Graph(NamedTuple):
    x: np.ndarray
    adjacency: np.ndarray
    mask: np.ndarray
    attrs: dict[str, np.ndarray]

    def reordered(self, order: np.ndarray) -> "_Graph":
        graph = jax.tree.map(lambda values: values[order], self)
        return graph._replace(adjacency=graph.adjacency[:, order])

    def only(self, mask: np.ndarray) -> "_Graph":
        """Returns the graph with all slots outside `mask` emptied, as the windows empty them."""
        graph = jax.tree.map(lambda values: (values.T * mask).T, self)
        return graph._replace(adjacency=graph.adjacency * mask)


class _Result(NamedTuple):
    """The outputs, and the gradients of `(out * probe).sum()`."""

    out: np.ndarray
    d_params: PyTree
    d_x: np.ndarray
    sown: PyTree  # the means of the losses, and the weights of the edges


class _Checks:
    """Has a method for each check, which returns what it found or raises."""

    def __init__(self, operator: Operator, width: int) -> None:
        self.operator, self.width, self.rng = operator, width, np.random.default_rng(0)
        nodes = ((operator.declared_hops or 0) + 4) * SLOTS
        frame, slot = np.divmod(np.arange(nodes, dtype="i4"), SLOTS)
        # Frames in a row, each linked to the next, so that hops can be counted in frames.
        near = abs(frame[:, None] - frame) <= 1
        linked = near & ((self.rng.random(near.shape) < 0.7) | (slot[:, None] == slot))
        weights = self.rng.uniform(0.5, 1.5, near.shape).astype("f4") * linked
        corner = self.rng.uniform(0, 100, (nodes, 2)).astype("f4")
        box, kind = np.hstack([corner, 1.5 * corner + 20]), slot // 2
        attrs = {"kind": kind, "frame": frame, "box": box, "track": slot}
        attrs["velocity"] = self._noise(nodes, 2)
        self.graph = _Graph(self._noise(nodes, width), weights, np.ones(nodes, bool), attrs)
        self.probe = self._noise(nodes, width)
        self._compiled = jax.jit(self._differentiate)

    def jit(self) -> str:
        variables, graph = jax.device_put((self.variables, self.graph))
        eager = self._forward(variables, graph)[0]
        _assert_close(self._run(self.graph).out, eager, "the output without jit")
        return "the same output with and without jit"

    def padding(self) -> str:
        padded, order = self._padded
        out, d_params, d_x, _ = self._run(padded, self.probe[order])
        what = "the output or gradient with empty slots added. Apply `mask` to every sum and mean"
        _assert_close(
            (out[padded.mask], d_params, d_x[padded.mask]), self._run(self.graph)[:3], what
        )
        return "empty slots change neither outputs nor gradients"

    def order(self) -> str:
        order = self.rng.permutation(len(self.probe))
        out = self._run(self.graph.reordered(order))[0]
        what = "the output with the nodes in another order. For time, ask for `frame`"
        _assert_close(out, self._run(self.graph)[0][order], what)
        return "reordering the nodes reorders the outputs"

    def empty(self) -> str:
        graph, nodes = self.graph, np.arange(len(self.probe))
        cases = {
            "no nodes": graph.only(nodes < 0),
            "one node": graph.only(nodes == 1),
            "no edges": graph._replace(adjacency=0 * graph.adjacency),
            "features of zero": graph._replace(x=0 * graph.x),
        }
        if bad := [name for name, case in cases.items() if not _finite(self._run(case)[:3])]:
            raise _Failure(f"NaN or infinite outputs or gradients with: {', '.join(bad)}")
        return f"finite outputs and gradients with {', '.join(cases)}"

    def hops(self) -> str:
        hops, frame = self.operator.declared_hops, self.graph.attrs["frame"]
        if hops is None and self.operator.halo is not None:
            return f"its program shows that it depends on nodes up to {self.operator.halo} away"
        if hops is None:
            return "not known, so it gets whole windows. If it looks only so far, declare `hops`"
        out, _, d_x, _ = self._run(self.graph, self.probe * (frame == 0)[:, None])
        hint = f"hops = {hops}. Raise `hops`, or set it to None"
        if abs(d_x[frame > hops]).max() > 1e-6 * abs(d_x).max():
            raise _Failure(f"it reads features beyond {hint}")
        cut = self._run(self.graph.only(frame <= hops + 1))[0]
        _assert_close(
            cut[frame == 0], out[frame == 0], f"the output without the graph far beyond {hint}"
        )
        return f"it looks no further than hops = {hops}"

    def band(self) -> str:
        if self.operator.form is not EdgeForm:
            return "it is given dense graphs alone"
        frames = 2 * (self.operator.halo or 1) + 6
        mask = self.rng.random((1, frames, SLOTS + 1)) < 0.9
        corner = self.rng.uniform(0, 100, (*mask.shape, 2)).astype("f4")
        boxes, track = np.concatenate([corner, 1.5 * corner + 20], -1), mask.cumsum(-1)
        variables = {kind: {"layer0_scale0": tree} for kind, tree in self.variables.items()}

        def on_both(x: jax.Array, links: jax.Array, *clip: jax.Array) -> list[jax.Array]:
            boxes, track, mask = clip
            band, attrs = person_object_graph(links, mask), node_attrs(boxes, track, mask, 2)
            layers = partial(MultiScaleOperator, self.operator, 1, (Scale(frames - 1, 1),))
            results: list[Any] = [
                layers(people).apply(variables, x, ClipGraphs(adjacency, mask, attrs))
                for people, adjacency in ((2, band), (None, band_to_dense(band)))
            ]
            return [result.states for result in results]

        x = self._noise(*mask.shape, self.width)
        links = self.rng.random((1, frames, 1, 2, 2)) < 0.7
        on_band, on_dense = jax.jit(on_both)(x, links, boxes, track, mask)
        what = "the output on a band. Combine nodes and edges only through the methods of `graph`"
        _assert_close(on_band, on_dense, what)
        return "the same output on a band as on a dense adjacency"

    def train(self) -> str:
        if not self.operator.uses_train:
            return "it is the same in training"
        first, second = (self._run(self.graph, key=jax.random.key(seed)) for seed in (0, 1))
        if not _finite(first):
            raise _Failure("NaN or infinite outputs or gradients in training")
        if not np.allclose(first.out, second.out):
            return "its draws follow the example's seed"
        if self.operator.has_batch_stats or np.allclose(first.out, self._run(self.graph).out):
            return "it draws nothing"
        raise _Failure(
            "its output differs in training, but not from seed to seed. Draw with nn.Dropout or "
            'self.make_rng("dropout"), and normalise with nn.BatchNorm'
        )

    def sown(self) -> str:
        key = jax.random.key(0) if self.operator.uses_train else None
        losses, edges = self._run(self.graph, key=key).sown
        if not losses and edges is None:
            return "it sows nothing"
        (padded, order), empty = self._padded, self.graph.only(~self.graph.mask)
        if not _finite((losses, edges, self._run(empty, key=key).sown)):
            raise _Failure("NaN or infinite values in what it sows")

        def total(params: PyTree, graph: PyTree) -> jax.Array:
            terms = self._forward(self.variables | {"params": params}, graph, key)[1][0]
            return sum(terms.values(), jnp.zeros(()))

        cleared = padded.only(padded.mask)
        if not _finite(jax.jit(jax.grad(total))(self.variables["params"], cleared)):
            raise _Failure(
                "NaN or infinite gradients of a loss. Keep logarithms and roots away from 0, which "
                "empty slots and missing edges hold"
            )
        if key is None or _same(losses, self._run(self.graph, key=jax.random.key(1)).sown[0]):
            what = "a loss with empty slots added. Sow a value for each node or each edge"
            _assert_close(self._run(padded, self.probe[order], key).sown[0], losses, what)
        drawn = "no" if edges is None else "finite"
        return f"{len(losses)} loss terms that ignore padding, and {drawn} weights of edges"

    def vmap(self) -> str:
        other = self.graph.only(np.arange(len(self.probe)) % 4 > 0)
        runs = [(self.variables, self.graph), (self._perturbed(self.variables), other)]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *runs)
        together = jax.jit(jax.vmap(partial(self._differentiate, probe=self.probe)))(*stacked)
        alone = [self._compiled(*run, self.probe, None) for run in runs]
        expected = jax.tree.map(lambda *leaves: np.stack(leaves), *alone)
        _assert_close(together, expected, "the result under vmap")
        return "two runs together equal each alone"

    def bf16(self) -> str:
        result = self._run(self.graph._replace(x=self.graph.x.astype(jnp.bfloat16)))
        if not _finite(result):
            raise _Failure("NaN or infinite outputs or gradients in bfloat16")
        error = _assert_close(
            result[0], self._run(self.graph)[0], "the output in bfloat16", limit=0.05
        )
        return f"within {error:.1%} of float32"

    def speed(self) -> str:
        mask, scales = jnp.ones(TIMED, bool), (Scale(TIMED[1], TIMED[1]),)
        band = jax.jit(person_object_graph)(np.ones((*TIMED[:2], 1, 3, 3), bool), mask)
        x, graphs = self._noise(*TIMED, self.width), ClipGraphs(band, mask, blank_attrs(*TIMED))
        backend = replace(PORTABLE, platform=jax.default_backend())
        seconds = _step_time(MultiScaleOperator(self.operator, 1, scales, 3, backend), x, graphs)
        gcn = _step_time(MultiScaleGCN(1, scales), x, band, mask)
        return (
            f"{seconds * 1e3:.1f} ms a layer with gradients, {seconds / gcn:.1f} times gcn's "
            f"({TIMED[0]} clips of {TIMED[1] * TIMED[2]} nodes, {jax.default_backend()})"
        )

    @cached_property
    def variables(self) -> PyTree:
        """The initial variables plus noise, since a weight of zero could hide a fault."""
        return self._perturbed(jax.jit(self.operator.init)(jax.random.key(0)))

    @cached_property
    def _padded(self) -> tuple[_Graph, np.ndarray]:
        """The graph with as many empty slots again, and the node that each slot is a copy of."""
        real = len(self.probe)
        order = self.rng.permutation(np.arange(real).repeat(2))
        mask = np.zeros(2 * real, bool)
        mask[np.sort(self.rng.choice(2 * real, real, replace=False))] = True
        order[mask] = np.arange(real)
        padded = self.graph.reordered(order).only(mask)
        return padded._replace(x=np.where(mask[:, None], padded.x, 9 * self.probe[order])), order

    def _perturbed(self, variables: PyTree) -> PyTree:
        return jax.tree.map(lambda p: np.asarray(p) + 0.05 * self._noise(*p.shape), variables)

    def _noise(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)

    def _forward(
        self, variables: PyTree, graph: PyTree, key: jax.Array | None = None
    ) -> tuple[jax.Array, PyTree]:
        """Runs the operator on the graph as a dense adjacency, and returns what it sows too."""
        x, adjacency, mask, attrs = jax.tree.map(lambda values: values[None], graph)
        piece = Piece(adjacency[:, :, None], None, mask, attrs, jnp.ones(1))
        form = self.operator.form.of(piece, None, x.dtype, PORTABLE)
        output = self.operator.apply(variables, x, form, key)
        losses = {
            name: total / jnp.maximum(weight, 1) for name, (total, weight) in output.losses.items()
        }
        return output.nodes[0].astype(jnp.float32), (losses, output.edges)

    def _differentiate(
        self, variables: PyTree, graph: PyTree, probe: PyTree, key: jax.Array | None = None
    ) -> tuple[Any, ...]:
        def forward(params: PyTree, x: jax.Array) -> tuple[jax.Array, PyTree]:
            return self._forward(variables | {"params": params}, graph._replace(x=x), key)

        out, vjp_fn, sown = jax.vjp(forward, variables["params"], graph.x, has_aux=True)
        d_params, d_x = vjp_fn(probe)
        return out, d_params, zero_outside(graph.mask, d_x).astype(jnp.float32), sown

    def _run(
        self, graph: _Graph, probe: np.ndarray | None = None, key: jax.Array | None = None
    ) -> _Result:
        """Runs the operator, in training if there is a `key`."""
        probe = self.probe if probe is None else probe
        return _Result(*jax.device_get(self._compiled(self.variables, graph, probe, key)))


def _same(first: PyTree, second: PyTree) -> bool:
    return bool(np.allclose(_flat(first), _flat(second)))


def _flat(tree: PyTree) -> np.ndarray:
    return np.concatenate([[], *(np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree))])


def _finite(tree: PyTree) -> bool:
    return bool(np.isfinite(_flat(tree)).all())


def _assert_close(got: PyTree, expected: PyTree, what: str, limit: float = 1e-4) -> float:
    got, expected = _flat(got), _flat(expected)
    error = float(np.linalg.norm(got - expected) / max(float(np.linalg.norm(expected)), 1e-6))
    if not error <= limit:
        change = f"a change of {error:.2%}" if np.isfinite(error) else "NaN"
        raise _Failure(f"{change} in {what}")
    return error


def _step_time(layer: nn.Module, *inputs: PyTree) -> float:
    apply: Callable[..., Any] = layer.apply
    shapes = jax.eval_shape(layer.init, jax.random.key(0), *inputs)
    arguments = jax.device_put((jax.tree.map(lambda p: np.ones(p.shape, "f4"), shapes), *inputs))

    def total(*args: PyTree) -> jax.Array:
        return jax.tree.leaves(apply(*args))[0].sum()

    options = CPU_OPTIONS if jax.default_backend() == "cpu" else None
    step, times = jax.jit(jax.grad(total, (0, 1)), compiler_options=options), []
    for _ in range(6):  # the first compiles
        start = time.perf_counter()
        jax.block_until_ready(step(*arguments))
        times.append(time.perf_counter() - start)
    return min(times)
