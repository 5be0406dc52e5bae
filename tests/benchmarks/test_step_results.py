"""How timings become ratios, and how a contender's failure is kept to itself."""

from contextlib import closing

import pytest

from benchmarks.chart import pairs, table
from benchmarks.step import agrees, compare
from benchmarks.workers import Failure, Worker


def row(ms, agrees=None):
    times = {"ms": ms, "min": ms, "max": ms, "compile_seconds": 1, "device_peak_mib": 1}
    checked = {"agrees": agrees, "errors": {"logits": 0, "gradients/head": 0}}
    return times | ({} if agrees is None else checked)


def test_the_peer_is_the_fastest_twin_that_agrees_in_the_same_precision():
    rows = {
        "jaxsocial": row(2),
        "eager": row(10, True),
        "compiled": row(6, True),
        "streams": row(1, False),
        "eager-bf16": row(1, True),
        "pyg": row(1, True) | {"failed": "out of memory"},
        "vmap": row(3, True),
    }
    entry = {"rows": rows, "floor_ms": 0.5, "size": {"members": 32}}
    compare(entry)
    result = {"workloads": {"grid": entry}}
    ratios = {label: theirs["ratio"] for label, _, theirs in pairs(result)}
    assert ratios == {"Grid, run by run": 3, "Grid, vmap": 1.5}
    for expected in ("streams | 1 (1 to 1) | none | 2.0", "pyg | failed", "**1.50**"):
        assert expected in table(result)


def test_an_error_that_is_no_number_does_not_agree():
    assert agrees({"logits": 0, "gradients/head": 0}, "bfloat16")
    assert not agrees({"logits": 0, "gradients/head": float("nan")}, "bfloat16")


@pytest.mark.parametrize(
    ("module", "function", "argument", "limit", "message"),
    [
        ("math", "sqrt", -1, 60, "ValueError"),
        ("no_such_module", "f", 0, 60, "ModuleNotFoundError"),
        ("os", "_exit", 3, 60, "status 3"),
        ("time", "sleep", 60, 0.1, "Over"),
    ],
)
def test_a_worker_that_raises_dies_or_hangs_is_reported(module, function, argument, limit, message):
    with closing(Worker(module, limit)) as worker, pytest.raises(Failure, match=message):
        worker.function(function, argument)
