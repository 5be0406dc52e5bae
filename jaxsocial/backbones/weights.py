"""The one loader of pretrained weights: safetensors from the hub, a folder or a file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 of some files)
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from jaxsocial.errors import UserError

Params = dict[str, Any]
_TENSORS, _CONFIG = "model.safetensors", "config.json"


@dataclass
class TorchWeights:
    """Tensors under their PyTorch names. Each method takes some out, in Flax's layout."""

    source: str
    tensors: dict[str, np.ndarray]
    config: dict[str, Any]
    folds: bool = True  # false: a convolution keeps its batch norm's `scale` apart

    def unsupported(self, reason: str) -> UserError:
        """Returns the error for weights of an architecture that cannot be read."""
        return UserError(
            f"{self.source}: {reason}. Use a DETR from transformers as the detector, "
            "and a plain ResNet, VGG or Inception-v3 from timm or torchvision as a backbone."
        )

    def count(self, pattern: str, start: int = 0) -> int:
        """Returns how many tensors in a row fit `pattern`, with {} counting up from `start`."""
        count = 0
        while pattern.format(start + count) in self.tensors:
            count += 1
        return count

    def take(self, name: str) -> np.ndarray:
        """Removes the tensor `name`, and returns it in float32."""
        if name not in self.tensors:
            raise self.unsupported(f"There is no tensor '{name}'")
        return self.tensors.pop(name).astype(np.float32, copy=False)

    def dense(self, name: str) -> Params:
        """Takes the parameters of a linear layer or a 1 x 1 convolution."""
        kernel = self.take(f"{name}.weight")
        return {"kernel": kernel.reshape(len(kernel), -1).T, "bias": self.take(f"{name}.bias")}

    def layer_norm(self, name: str) -> Params:
        """Takes the parameters of a layer norm."""
        return {"scale": self.take(f"{name}.weight"), "bias": self.take(f"{name}.bias")}

    def conv(self, name: str, batch_norm: str | None = None, epsilon: float = 1e-5) -> Params:
        """Takes the parameters of a convolution, with the batch norm that follows it folded in."""
        kernel = self.take(f"{name}.weight").transpose(2, 3, 1, 0)
        if batch_norm is None:
            return {"kernel": kernel, "bias": self.take(f"{name}.bias")}
        scale, bias, mean, variance = (
            self.take(f"{batch_norm}.{part}")
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = scale / np.sqrt(variance + epsilon)
        params = {"kernel": kernel * scale} if self.folds else {"kernel": kernel, "scale": scale}
        return params | {"bias": bias - mean * scale}

    def finish(self, *classifiers: str) -> None:
        """Refuses leftover tensors: they belong to a variant that would run, but wrongly."""
        for name in self.tensors:
            if not name.startswith(classifiers) and not name.endswith("num_batches_tracked"):
                raise self.unsupported(f"The tensor '{name}' belongs to another architecture")


def load_weights(source: str, tensors: str = _TENSORS) -> TorchWeights:
    """Reads a .safetensors file, a folder with `tensors`, or a hub model: `repo[@revision]`."""
    path = Path(source).expanduser()
    file = path if path.is_file() else find_file(source, tensors)
    config = file.with_name(_CONFIG)
    try:
        settings = json.loads(config.read_bytes()) if config.exists() else {}
    except ValueError as error:
        raise UserError(f"{config}: This is not JSON ({error}). Correct or remove it.") from None
    try:
        return TorchWeights(source, load_file(file), settings)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{file}: Cannot read weights ({error}). Give safetensors.") from None


def find_file(source: str, name: str) -> Path:
    """Returns the path of the file `name` in a folder, beside a file, or of a hub model."""
    path = Path(source).expanduser()
    if not path.exists():
        return _from_hub(source, name)
    return path / name if path.is_dir() else path.with_name(name)


def pinned(name: str) -> str:
    """Returns a hub model's name with its revision, as `repo@commit`, or a local path unchanged.

    What is stored under such a name is computed with the same weights on any machine. The hub is
    asked only if its cache does not know the model.
    """
    from huggingface_hub import resolve_revision
    from huggingface_hub.errors import RevisionResolutionError

    if Path(name).expanduser().exists():
        return name
    repo, _, revision = name.partition("@")
    with _hub_errors(name):
        try:
            commit = resolve_revision(repo, revision=revision or None, local_files_only=True)
        except RevisionResolutionError:
            commit = resolve_revision(repo, revision=revision or None)
    return f"{repo}@{commit.resolved}"


def _from_hub(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # One commit for all of a model's files, even if the hub moves on between two downloads.
    repo, _, commit = pinned(name).partition("@")
    with _hub_errors(name):
        cached = try_to_load_from_cache(repo, file, revision=commit)
        if isinstance(cached, str):
            return Path(cached)
        if file == _TENSORS:
            hf_hub_download(repo, _CONFIG, revision=commit)
        return Path(hf_hub_download(repo, file, revision=commit))


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub.errors import RevisionResolutionError, XetDownloadError
    from huggingface_hub.utils import httpx

    try:
        yield
    except (
        OSError,
        ValueError,
        RevisionResolutionError,
        XetDownloadError,
        httpx.HTTPError,
        httpx.InvalidURL,
    ) as error:
        raise UserError(
            f"{name}: No such file or folder, and no such model could be fetched from the "
            f"Hugging Face hub ({type(error).__name__}). Check the name and the connection."
        ) from None
