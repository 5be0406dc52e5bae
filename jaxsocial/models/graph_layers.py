"""What a model that runs an operator tells it, and does with what it sows."""

import numpy as np
from jaxtyping import Float

from jaxsocial.data.batch import SceneBatch
from jaxsocial.layers.operator_layers import Mode, Reasoned
from jaxsocial.models.base import Context, Outputs
from jaxsocial.models.figures import Edges

BOLDER = "A bolder line counts for more."
FrameEdges = Float[np.ndarray, "frames slots slots"]


def operator_mode(batch: SceneBatch, context: Context) -> Mode:
    """Returns the operator's mode. In a user's own loop, a batch with seeds is one for training."""
    if context.deterministic:
        return Mode()
    return Mode(context.training or batch.seed.any(), batch.seed, context.axis)


def operator_outputs(reasoned: Reasoned) -> Outputs:
    """Returns the outputs `losses` and `sown_edges`, if the operator has sown any."""
    outputs: Outputs = {"losses": reasoned.losses} if reasoned.losses else {}
    return outputs if reasoned.edges is None else outputs | {"sown_edges": reasoned.edges}


def sown_edges(weights: FrameEdges) -> Edges:
    """Returns the figure of the edge weights that an operator has sown."""
    note = f"The operator's weights within a frame, in its last layer. {BOLDER}"
    return Edges("Edge weights", scaled_edges(abs(weights)), note)


def scaled_edges(weights: FrameEdges) -> FrameEdges:
    """Returns the weights without self-loops, as fractions of each frame's largest."""
    others = weights * (1 - np.eye(weights.shape[-1]))
    return others / np.maximum(others.max((1, 2), keepdims=True), 1e-12)
