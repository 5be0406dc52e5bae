"""What a computation is traced for, and the one way that Pallas kernels are launched."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

Ref = Any  # a kernel's view of an array in memory; Pallas exports no type for it

# For `jax.jit`. The library behind XLA's fast products on a CPU is far slower than XLA at sums.
CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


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
