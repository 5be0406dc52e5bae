"""How pretrained networks run during extraction: their type and their compiler options."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxsocial.core.backend import CPU_OPTIONS, default_dtype


def on_cpu() -> bool:
    """Returns whether the networks run on a CPU, where large batches gain nothing."""
    return jax.default_backend() == "cpu"


def network_dtype() -> np.dtype:
    """Returns the type that the networks compute in on this host's first device."""
    return default_dtype(jax.local_devices()[0])


def jit_network(
    function: Callable[..., Any], static_argnames: Sequence[str] = ()
) -> Callable[..., Any]:
    """Returns `jax.jit(function)` with the compiler options that suit this host's device."""
    options = CPU_OPTIONS if on_cpu() else None
    return jax.jit(function, static_argnames=static_argnames, compiler_options=options)
