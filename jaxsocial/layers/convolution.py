"""A convolution whose gradient is fast inside a loop on a CPU too.

JAX writes a convolution's gradients with permuted axes, which XLA's CPU compiler puts in order only
outside loops. Inside one, as over crops or the parts of a batch, a step then takes many times as
long. Here the tangents have the permuted axes, so that their transposes, the gradients, are
convolutions in the usual layout.
"""

import jax
from jax import lax
from jaxtyping import Array, Float

Padding = tuple[int, int]  # zeros above and below, and on either side


def convolve(
    x: Float[Array, "batch height width inputs"],
    kernel: Float[Array, "rows columns inputs outputs"],
    stride: int,
    padding: Padding,
) -> Float[Array, "batch new_height new_width outputs"]:
    """Returns the 2D convolution of `x` with `kernel`."""
    function = _convolve_on_cpu if jax.default_backend() == "cpu" else _convolve
    return function(x, kernel, stride, padding)


def _convolve(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    return _in_layout(("NHWC", "HWIO", "NHWC"), x, kernel, stride, padding)


def _in_layout(
    layout: tuple[str, str, str], x: Array, kernel: Array, stride: int, padding: Padding
) -> Array:
    both_sides = [(zeros, zeros) for zeros in padding]
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), both_sides, dimension_numbers=layout
    )


def _convolve_jvp(
    stride: int, padding: Padding, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (x, kernel), (dx, d_kernel) = primals, tangents
    from_x = _in_layout(("NHWC", "HWOI", "NHWC"), dx, kernel.swapaxes(2, 3), stride, padding)
    from_kernel = _in_layout(
        ("CHWN", "IHWO", "HWNC"), x.swapaxes(0, 3), d_kernel.transpose(2, 0, 1, 3), stride, padding
    )
    return _convolve_on_cpu(x, kernel, stride, padding), from_x + from_kernel.transpose(2, 0, 1, 3)


_convolve_on_cpu = jax.custom_jvp(_convolve, nondiff_argnums=(2, 3))
_convolve_on_cpu.defjvp(_convolve_jvp)
