"""Brings HDR video (ITU-R BT.2100) to the ordinary colours that the networks have learned."""

import functools

import numpy as np
from jaxtyping import Float64, UInt8
from PIL import Image, ImageFilter

PQ, HLG = HDR_TRANSFERS = (16, 18)  # FFmpeg's numbers
_WHITE = 203  # cd/m2 of a white surface (BT.2408)
_KNEE = 0.5  # of white. Brighter light is compressed, to leave room for highlights.
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
_STEPS = 52  # a colour in 5 along each axis


def tone_mapped(
    rgb: UInt8[np.ndarray, "height width 3"], transfer: int
) -> UInt8[np.ndarray, "height width 3"]:
    """Returns an HDR frame in BT.709 colours. `transfer` is `PQ` or `HLG`."""
    return np.asarray(Image.fromarray(rgb).filter(_table(transfer)))


@functools.cache
def _table(transfer: int) -> ImageFilter.Color3DLUT:
    """Builds the lookup table. FFmpeg's scaler could do this, but takes 2 s for each clip."""
    signal = np.indices((_STEPS,) * 3).reshape(3, -1)[::-1].T / (_STEPS - 1)  # red runs fastest
    light = np.maximum(_light(signal, transfer) @ _TO_BT709.T / _WHITE, 0)
    # Scaling the three channels alike keeps the hue.
    peak = np.maximum(light.max(axis=1, keepdims=True), _KNEE)
    compressed = 1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)
    colours = (light * compressed / peak) ** (1 / 2.4)
    return ImageFilter.Color3DLUT(_STEPS, colours.astype(np.float32))


def _light(
    signal: Float64[np.ndarray, "colours 3"], transfer: int
) -> Float64[np.ndarray, "colours 3"]:
    """Returns the displayed light in cd/m2. For HLG, the display's peak is 1,000."""
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        return 10_000 * ratio ** (1 / 0.1593017578125)
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return 1000 * (scene @ _LUMINANCE)[:, None] ** 0.2 * scene
