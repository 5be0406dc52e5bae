"""A convolution whose gradient is fast inside a loop on a CPU too.

JAX writes a convolution's gradients with permuted axes, which XLA's CPU compiler puts in order only
outside loops. Inside one, as over crops or the parts of a batch, a step then takes many times as
long. Here the gradients are convolutions in the usual layout.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Images = Float[Array, "batch height width channels"]
Kernel = Float[Array, "rows columns inputs outputs"]
Margins = tuple[int, int]  # of zeros: above and below, and on either side

_conv = partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def convolve(x: Images, kernel: Kernel, stride: int, margins: Margins) -> Images:
    return (_ordered if jax.default_backend() == "cpu" else _plain)(x, kernel, stride, margins)


def _plain(x: Images, kernel: Kernel, stride: int, margins: Margins) -> Images:
    return _conv(x, kernel, (stride, stride), [(margin, margin) for margin in margins])


def _forward(
    x: Images, kernel: Kernel, stride: int, margins: Margins
) -> tuple[Images, tuple[Images, Kernel]]:
    return _plain(x, kernel, stride, margins), (x, kernel)


def _backward(
    stride: int, margins: Margins, saved: tuple[Images, Kernel], of_output: Images
) -> tuple[Images, Kernel]:
    x, kernel = saved
    around_output, around_input = [], []
    for cells, side, margin in zip(x.shape[1:3], kernel.shape[:2], margins, strict=True):
        unread = (cells + 2 * margin - side) % stride  # past the last window
        around_output.append((side - 1 - margin, side - 1 - margin + unread))
        around_input.append((margin, margin - unread))
    turned, steps = jnp.flip(kernel, (0, 1)).swapaxes(2, 3), (stride, stride)
    of_x = _conv(of_output, turned, (1, 1), around_output, lhs_dilation=steps)
    # The batch and the channels change places, and the output's gradient is the kernel.
    as_kernel = of_output.transpose(1, 2, 0, 3)
    of_kernel = _conv(jnp.swapaxes(x, 0, 3), as_kernel, (1, 1), around_input, rhs_dilation=steps)
    return of_x, of_kernel.transpose(1, 2, 0, 3)


_ordered = jax.custom_vjp(_plain, nondiff_argnums=(2, 3))
_ordered.defvjp(_forward, _backward)
