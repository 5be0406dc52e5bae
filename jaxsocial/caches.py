"""What is kept between commands, in the user's cache folder."""

import os
from pathlib import Path

import jax


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxsocial"


def cache_compilations() -> None:
    """Keeps every compiled program on disk, in JAX's own cache folder if the user has set one."""
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
