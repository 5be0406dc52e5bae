"""A dense layer on standardised features, which never standardises the features themselves."""

from typing import NamedTuple

import flax.linen as nn
from jaxtyping import Array, Float

from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.core.rows import Rows, project_rows


class FeatureStats(NamedTuple):
    """Of each feature, over training data."""

    mean: Float[Array, " features"]
    std: Float[Array, " features"]


class StandardizedDense(nn.Module):
    """((x - mean) / deviation) W + b. The moments fold into W and b, which saves a pass over x."""

    width: int
    backend: Backend = PORTABLE

    @nn.compact
    def __call__(
        self, x: Float[Array, "... features"] | Rows, stats: FeatureStats | None = None
    ) -> Float[Array, "... width"]:
        features = (x.table if isinstance(x, Rows) else x).shape[-1]
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (features, self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        if stats is not None:
            kernel = kernel / stats.std[:, None]
        kernel = kernel.astype(self.backend.dtype)
        if stats is not None:
            # From the rounded kernel, so that the mean cancels what the product really adds.
            bias = bias - (stats.mean[:, None] * kernel).sum(0)
        if isinstance(x, Rows):
            product = project_rows(x, kernel, self.backend)
        else:
            product = x.astype(kernel.dtype) @ kernel
        return (product + bias).astype(kernel.dtype)
