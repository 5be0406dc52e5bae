"""What a computation is traced for, and the one way that Pallas kernels are launched."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Ref = Any  # a kernel's view of an array in memory; Pallas exports no type for it

# For `jax.jit`. The library behind XLA's fast products on a CPU is far slower than XLA at sums.
CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def lacks_bfloat16(device: jax.Device) -> bool:
    """Returns whether `device` is an NVIDIA card before Ampere, such as a V100 or a T4.

    XLA refuses to compile the bfloat16 products of attention for these.
    """
    if device.platform != "gpu":
        return False
    major = device.compute_capability.partition(".")[0]  # AMD's cards give a name: "gfx90a"
    return major.isdigit() and int(major) < 8


def default_dtype(device: jax.Device) -> np.dtype:
    """Returns the type of activations on `device`: bfloat16 where it is fast, else float32."""
    is_slow = device.platform == "cpu" or lacks_bfloat16(device)
    return jnp.dtype(jnp.float32 if is_slow else jnp.bfloat16)


@dataclass(frozen=True)
class Target:
    """Chooses between equivalent ways to compute. The default runs anywhere, in float32."""

    platform: str = "cpu"
    dtype: Any = jnp.float32  # of activations; weights and sums stay float32
    kernels: bool = False  # Pallas kernels where shapes allow; interpreted on the CPU

    def launch(
        self, kernel: Callable[..., None], *, warps: int, stages: int, **options: Any
    ) -> Callable[..., Any]:
        """`pallas_call` for a Triton kernel that indexes whole arrays by its program ids."""
        from jax.experimental import pallas
        from jax.experimental.pallas import triton

        return pallas.pallas_call(
            kernel,
            compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
            interpret=self.platform == "cpu",
            **options,
        )


PORTABLE = Target()
