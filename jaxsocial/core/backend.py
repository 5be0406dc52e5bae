"""The platform and precision that a computation is traced for, and how kernels are launched."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Ref = Any  # a kernel's view of an array; Triton's loads name a private type, not `jax.Ref`

# For `jax.jit`. The library behind XLA's fast products on a CPU is far slower than XLA at sums.
CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def lacks_bfloat16(device: jax.Device) -> bool:
    """Returns whether `device` is an NVIDIA card before Ampere, such as a V100 or a T4.

    XLA refuses to compile the bfloat16 products of attention for these.
    """
    # Other accelerators have no compute capability, or a name such as AMD's "gfx90a".
    major = getattr(device, "compute_capability", "").partition(".")[0]
    return major.isdigit() and int(major) < 8


def default_dtype(device: jax.Device) -> np.dtype:
    """Returns the type of activations on `device`: bfloat16 where it is fast, else float32."""
    is_slow = device.platform == "cpu" or lacks_bfloat16(device)
    return jnp.dtype(jnp.float32 if is_slow else jnp.bfloat16)


def has_triton() -> bool:
    """Returns whether Pallas has the Triton backend that the kernels need. JAX 0.12 has none."""
    return find_spec("jax.experimental.pallas.triton") is not None


@dataclass(frozen=True)
class Backend:
    """Chooses between equivalent ways to compute. The default runs anywhere, in float32."""

    platform: str = "cpu"
    dtype: DTypeLike = jnp.float32  # of activations; weights and sums stay float32
    kernels: bool = False  # Pallas kernels where shapes allow; interpreted on the CPU
    # False: no kernels and only plain formulas, which are slower but allow `jax.jvp`, second
    # derivatives and gradients to the input features.
    custom_gradients: bool = True

    def __post_init__(self) -> None:
        if self.kernels and not (self.custom_gradients and has_triton()):
            object.__setattr__(self, "kernels", False)

    def launch(
        self, kernel: Callable[..., None], *, warps: int, stages: int, **options: Any
    ) -> Callable[..., Any]:
        """Returns `pallas_call` for a Triton kernel that indexes whole arrays by program id."""
        import jax.experimental.pallas.triton as triton
        from jax.experimental import pallas

        return pallas.pallas_call(
            kernel,
            compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
            interpret=self.platform == "cpu",
            **options,
        )


PORTABLE = Backend()
PLAIN = Backend(custom_gradients=False)
