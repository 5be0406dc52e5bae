"""CLIP's embeddings of pictures and texts. None depends on what is embedded along with it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache, partial
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Float32, UInt8
from PIL import Image

from jaxsocial.backbones.clip import read_clip
from jaxsocial.backbones.weights import Params, find_file, load_weights
from jaxsocial.core.backend import CPU_OPTIONS, default_dtype
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip, read_frames
from jaxsocial.runtime.caches import cache_compilations
from jaxsocial.runtime.resources import available_cores
from jaxsocial.sources.extras import require_tokenizer

LENGTH_STEP = 32  # a text is padded to a multiple of this, and each length compiles once

Tower = Callable[[np.ndarray], jax.Array]


class Embedder:
    """A pair of compiled CLIP towers, for images and texts, from a hub name or local weights."""

    def __init__(self, source: str) -> None:
        on_cpu = jax.default_backend() == "cpu"
        dtype = default_dtype(jax.local_devices()[0])
        image, text = read_clip(load_weights(source, "open_clip_model.safetensors"), dtype)

        def compiled(tower: nn.Module, params: Params) -> Tower:
            params = jax.device_put(jax.tree.map(lambda x: x.astype(dtype, copy=False), params))
            apply = jax.jit(tower.apply, compiler_options=CPU_OPTIONS if on_cpu else None)
            return partial(apply, {"params": params})

        self._image_tower, self._text_tower = compiled(*image), compiled(*text)
        self._batch = 4 if on_cpu else 64
        self._side, self._positions, self.width = image[0].side, text[0].positions, text[0].width
        self._source = source

    def pictures(
        self, clips: Sequence[Clip], frames: int
    ) -> list[Float32[np.ndarray, "frames width"]]:
        """Embeds up to `frames` evenly spread frames of each image, video or folder of frames."""

        def squares(clip: Clip) -> list[np.ndarray]:
            pixels = read_frames(clip, frames, lambda size: size).pixels
            return [centre_square(frame, self._side) for frame in pixels]

        with ThreadPoolExecutor(min(available_cores(), 8)) as threads:
            decoded = list(threads.map(squares, clips))
        vectors = iter(
            self._embed(self._image_tower, [x for clip_frames in decoded for x in clip_frames])
        )
        return [np.stack([next(vectors) for _ in clip_frames]) for clip_frames in decoded]

    def texts(self, texts: Sequence[str]) -> list[Float32[np.ndarray, "1 width"]]:
        """Embeds each text. What lies past CLIP's 77 tokens is cut off."""
        by_length: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
        for text in dict.fromkeys(texts):
            tokens = np.array(self._tokenize(text), np.int32)
            length = min(len(tokens) + -len(tokens) % LENGTH_STEP, self._positions)
            by_length[length][text] = np.pad(tokens, (0, length - len(tokens)))
        vectors: dict[str, np.ndarray] = {}
        for rows in by_length.values():
            vectors |= zip(rows, self._embed(self._text_tower, [*rows.values()]), strict=True)
        return [vectors[text][None] for text in texts]

    @cached_property
    def _tokenize(self) -> Callable[[str], list[int]]:
        return load_tokenizer(find_file(self._source, "tokenizer.json"), self._positions)

    @cache_compilations()
    def _embed(self, tower: Tower, inputs: list[np.ndarray]) -> list[np.ndarray]:
        size = self._batch
        padded = inputs + inputs[-1:] * (-len(inputs) % size)
        batches = [tower(np.stack(padded[i : i + size])) for i in range(0, len(padded), size)]
        return [row for batch in batches for row in np.asarray(batch, np.float32)][: len(inputs)]


@lru_cache(maxsize=1)
def embedder(source: str) -> Embedder:
    """Returns a cached `Embedder`, since `predict` reads its inputs one by one."""
    return Embedder(source)


def load_tokenizer(file: Path, max_tokens: int) -> Callable[[str], list[int]]:
    """Returns a function from a text to its token ids. A long text is cut before its end mark."""
    require_tokenizer()
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(file))
        if hasattr(tokenizer, "compile"):
            encode = tokenizer.compile().encode
        else:  # before tokenizers 1.0, which the transformers package still needs
            assert hasattr(tokenizer, "encode")
            encode = tokenizer.encode
    except Exception as error:  # 0.x raises no narrower type
        raise UserError(f"{file}: Cannot read the tokenizer ({error}). Give CLIP's.") from None

    def tokenize(text: str) -> list[int]:
        *ids, end = encode(text).ids
        return [*ids[: max_tokens - 1], end]

    return tokenize


def centre_square(
    pixels: UInt8[np.ndarray, "height width 3"], side: int
) -> UInt8[np.ndarray, "side side 3"]:
    """Scales the shorter edge to `side` and crops the middle, as in CLIP's training."""
    # The ends of a long, thin picture go first: scaled up, it could fill the memory.
    top, left = (max(edge - 8 * min(pixels.shape[:2]), 0) // 2 for edge in pixels.shape[:2])
    image = Image.fromarray(pixels[top : -top or None, left : -left or None])
    width, height = (side * edge // min(image.size) for edge in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    scaled = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
    return scaled[top : top + side, left : left + side]
