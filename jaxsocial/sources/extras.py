"""The libraries that only one reader needs, and the extras that install them."""

from importlib.util import find_spec

from jaxsocial.errors import UserError

# From a library's import name to the extra of setup.cfg that installs it.
EXTRAS = {
    "cv2": "video-views",
    "kaldi_native_fbank": "video-views",
    "arff": "tables",
    "h5py": "tables",
    "tokenizers": "clip",
}


class MissingExtra(UserError):
    """A fault of the installation, which would recur for every input of the same kind."""


def require(*modules: str, purpose: str) -> None:
    """Raises `MissingExtra` unless these keys of `EXTRAS` are installed. It imports none of them.

    `purpose` is the subject of the message, such as "Reading ARFF files".
    """
    for module in modules:
        if find_spec(module) is None:
            extra = EXTRAS[module]
            raise MissingExtra(
                f"{purpose} needs the extra '{extra}', which is not installed. In a clone of "
                f'jaxsocial, run: pip install ".[{extra}]"'
            )


def require_tokenizer() -> None:
    """Raises `MissingExtra` unless CLIP can embed texts. Pictures need no extra."""
    require("tokenizers", purpose="Embedding texts with CLIP")
