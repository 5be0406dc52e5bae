"""Checks that a graph operator keeps the promises that training relies on."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxsocial.errors import unknown
from jaxsocial.graph import Scale, person_object_graph
from jaxsocial.layers.multi_scale import MultiScaleGCN, MultiScaleOperator
from jaxsocial.operators import OPERATORS
from jaxsocial.operators.adapter import Operator
from jaxsocial.operators.common import blank_attrs
from jaxsocial.plugins.modules import explain, find_class, instantiate
from jaxsocial.plugins.source import read_sources

CHECKS = ("jit", "padding", "order", "empty", "hops", "vmap", "bf16", "speed")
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
        checks: which of jit, padding, order, empty, hops, vmap, bf16 and speed to run.
        strict: whether a failed check raises the report as an `AssertionError`.

    Returns:
        A report that prints a line for each check, and is true if all passed.
    """
    if misspelt := [name for name in checks if name not in CHECKS]:
        raise unknown("check", misspelt[0], CHECKS)
    key = Operator.key
    if isinstance(operator, str):
        operator = find_class(key, operator, OPERATORS, read_sources({key: operator}))
    module = instantiate(key, operator, {}) if isinstance(operator, type) else operator
    runner, findings, failed = _Checks(Operator(module), width), {}, []
    for name in (name for name in CHECKS if name in checks):
        try:
            with jax.default_matmul_precision(None if name == "speed" else "highest"):
                findings[name] = getattr(runner, name)()
        except Exception as error:
            findings[name] = str(error) if isinstance(error, _Failure) else explain(error)
            failed.append(name)
            if name == "jit":  # all the others run under jit
                break
    report = OperatorReport(runner.operator.name, findings, tuple(failed))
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


class _Checks:
    """Has a method for each check, which returns what it found or raises."""

    def __init__(self, operator: Operator, width: int) -> None:
        self.operator, self.width, self.rng = operator, width, np.random.default_rng(0)
        nodes = ((operator.hops or 0) + 4) * SLOTS
        frame, slot = np.divmod(np.arange(nodes, dtype="i4"), SLOTS)
        # Frames in a row, each linked to the next, so that hops can be counted in frames.
        near = abs(frame[:, None] - frame) <= 1
        linked = near & ((self.rng.random(near.shape) < 0.7) | (slot[:, None] == slot))
        weights = self.rng.uniform(0.5, 1.5, near.shape).astype("f4") * linked
        corner = self.rng.uniform(0, 100, (nodes, 2)).astype("f4")
        box, kind = np.hstack([corner, 1.5 * corner + 20]), slot // 2
        attrs = {"kind": kind, "frame": frame, "box": box, "track": slot}
        self.graph = _Graph(self._noise(nodes, width), weights, np.ones(nodes, bool), attrs)
        self.probe = self._noise(nodes, width)
        self._compiled = jax.jit(self._differentiate)

    def jit(self) -> str:
        out = self._run(self.graph)[0]
        params, graph = jax.device_put((self.params, self.graph))
        _assert_close(out, self.operator.apply(params, *graph), "the output without jit")
        return "the same output with and without jit"

    def padding(self) -> str:
        real = len(self.probe)
        order = self.rng.permutation(np.arange(real).repeat(2))
        mask = np.zeros(2 * real, bool)
        mask[np.sort(self.rng.choice(2 * real, real, replace=False))] = True
        order[mask] = np.arange(real)
        padded = self.graph.reordered(order).only(mask)
        padded = padded._replace(x=np.where(mask[:, None], padded.x, 9 * self.probe[order]))
        out, d_params, d_x = self._run(padded, self.probe[order])
        what = "the output or gradient with empty slots added. Apply `mask` to every sum and mean"
        _assert_close((out[mask], d_params, d_x[mask]), self._run(self.graph), what)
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
        if bad := [name for name, case in cases.items() if not _finite(self._run(case))]:
            raise _Failure(f"NaN or infinite outputs or gradients with: {', '.join(bad)}")
        return f"finite outputs and gradients with {', '.join(cases)}"

    def hops(self) -> str:
        hops, frame = self.operator.hops, self.graph.attrs["frame"]
        if hops is None:
            return "not declared, so it gets whole windows. Declare `hops` for long ones"
        out, _, d_x = self._run(self.graph, self.probe * (frame == 0)[:, None])
        hint = f"hops = {hops}. Raise `hops`, or set it to None"
        if abs(d_x[frame > hops]).max() > 1e-6 * abs(d_x).max():
            raise _Failure(f"it reads features beyond {hint}")
        cut = self._run(self.graph.only(frame <= hops + 1))[0]
        _assert_close(
            cut[frame == 0], out[frame == 0], f"the output without the graph far beyond {hint}"
        )
        return f"it looks no further than hops = {hops}"

    def vmap(self) -> str:
        other = self.graph.only(np.arange(len(self.probe)) % 4 > 0)
        runs = [(self.params, self.graph), (self._perturbed(self.params), other)]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *runs)
        together = jax.jit(jax.vmap(partial(self._differentiate, probe=self.probe)))(*stacked)
        alone = [self._compiled(*run, self.probe) for run in runs]
        _assert_close(
            together, jax.tree.map(lambda *x: np.stack(x), *alone), "the result under vmap"
        )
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
        mask, scales = np.ones(TIMED, bool), (Scale(TIMED[1], TIMED[1]),)
        band = jax.jit(person_object_graph)(np.ones((*TIMED[:2], 1, 3, 3), bool), mask)
        clips = self._noise(*TIMED, self.width), band, mask
        seconds = _step_time(
            MultiScaleOperator(self.operator, 1, scales), *clips, blank_attrs(*TIMED)
        )
        gcn = _step_time(MultiScaleGCN(1, scales), *clips)
        return (
            f"{seconds * 1e3:.1f} ms a layer with gradients, {seconds / gcn:.1f} times gcn's "
            f"({TIMED[0]} clips of {TIMED[1] * TIMED[2]} nodes, {jax.default_backend()})"
        )

    @cached_property
    def params(self) -> PyTree:
        """The initial parameters plus noise, since a weight of zero could hide a fault."""
        return self._perturbed(
            jax.jit(partial(self.operator.init, width=self.width))(jax.random.key(0))
        )

    def _perturbed(self, params: PyTree) -> PyTree:
        return jax.tree.map(lambda p: np.asarray(p) + 0.05 * self._noise(*p.shape), params)

    def _noise(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)

    def _differentiate(
        self, params: PyTree, graph: PyTree, probe: PyTree
    ) -> tuple[jax.Array, PyTree, jax.Array]:
        def outputs(params: PyTree, x: jax.Array) -> jax.Array:
            out = self.operator.apply(params, x, *graph[1:])
            return jnp.where(graph.mask[:, None], out, 0).astype(jnp.float32)

        out, vjp_fn = jax.vjp(outputs, params, graph.x)
        d_params, d_x = vjp_fn(probe)
        return out, d_params, jnp.where(graph.mask[:, None], d_x, 0).astype(jnp.float32)

    def _run(
        self, graph: _Graph, probe: np.ndarray | None = None
    ) -> tuple[np.ndarray, PyTree, np.ndarray]:
        """Returns the output, and the gradients of `(output * probe).sum()` to parameters and x."""
        probe = self.probe if probe is None else probe
        return jax.device_get(self._compiled(self.params, graph, probe))


def _flat(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])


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
    step, times = jax.jit(jax.grad(lambda *args: apply(*args).sum(), (0, 1))), []
    for _ in range(6):  # the first compiles
        start = time.perf_counter()
        jax.block_until_ready(step(*arguments))
        times.append(time.perf_counter() - start)
    return min(times)
