"""A run's copy of its plug-ins' source, which runs only where its user has trusted it.

A run may come from a stranger, so nothing inside it can establish trust. Training with a source
does, by a marker with its digest in the user's cache, and so does naming the digest in
`JAXSOCIAL_TRUST`.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from jaxsocial.config.schema import Config
from jaxsocial.errors import UserError
from jaxsocial.models import MODEL_KEY, model_class, model_source
from jaxsocial.plugins.source import Source, Sources, read_sources
from jaxsocial.runtime.caches import cache_folder
from jaxsocial.runtime.paths import children, files_under, remove_if_empty, write_whole

CODE, TRUST = "code", "JAXSOCIAL_TRUST"
Entries = dict[str, dict[str, str]]  # the module and digest of each source, for the manifest


def plugin_names(config: Config) -> dict[str, str]:
    """Returns, by config key, the names of the modules that the model lets users replace."""
    return model_class(config.model).plugins(config.model)


def current_sources(config: Config) -> Sources:
    """Returns the code of a config's plug-ins, as the user's files are now.

    The code of a user's model is that from which its config was read.
    """
    sources = read_sources(plugin_names(config))
    source = model_source(config.model)
    return {MODEL_KEY: source, **sources} if source else sources


def entries(sources: Sources) -> Entries:
    """Returns what a run's manifest records of its sources."""
    return {key: {"module": code.module, "digest": code.digest} for key, code in sources.items()}


def clear(run: Path, listed: Entries) -> None:
    """Removes the copies of the `listed` sources, and leaves any other file."""
    for folder in (child for child in children(run / CODE) if child.name in listed):
        for file in files_under(folder):
            if file.suffix == ".py":
                file.unlink()
    remove_if_empty(run / CODE)


def store(run: Path, sources: Sources) -> None:
    """Copies the sources into the run."""
    for key, source in sources.items():
        for path, content in source.files.items():
            (run / CODE / key / path).parent.mkdir(parents=True, exist_ok=True)
            write_whole(run / CODE / key / path, content)


def trust(sources: Sources) -> None:
    """Lets these sources run from any run's copy, for this user."""
    for source in sources.values():
        _marker(source).parent.mkdir(parents=True, exist_ok=True)
        _marker(source).touch()


def stored_sources(run: Path, listed: Entries, keys: Iterable[str]) -> Sources:
    """Returns a run's copies for `keys`. Refuses any that has changed or is not trusted."""
    sources = {}
    for key in keys:
        folder, entry = run / CODE / key, listed.get(key, {})
        copies = [file for file in files_under(folder) if file.suffix == ".py"]
        origins = {file.relative_to(folder).as_posix(): file for file in copies}
        files = {path: file.read_bytes() for path, file in origins.items()}
        sources[key] = Source(entry.get("module", ""), files, origins)
        if sources[key].digest != entry.get("digest"):
            raise UserError(
                f"{folder} is not the source of {key} that the run was trained with. Put that "
                "back, or train the run again."
            )
    named = os.environ.get(TRUST, "").split(",")
    if not all(source.digest in named or _marker(source).exists() for source in sources.values()):
        raise UserError(
            f"{run} needs Python code of its own for {' and '.join(sources)}, which you have not "
            f"trained with on this machine. Read {run / CODE}. To let it run, set "
            f"{TRUST}={','.join(source.digest for source in sources.values())}."
        )
    return sources


def _marker(source: Source) -> Path:
    return cache_folder() / "trusted" / source.digest
