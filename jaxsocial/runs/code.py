"""A run's copy of its plug-ins' source, which runs only where its user has vouched for it.

A run may come from a stranger, so nothing inside it can vouch. Training with a source does, by a
note of its digest in the user's cache, and so does naming the digest in `JAXSOCIAL_TRUST`.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from jaxsocial.config.schema import Config
from jaxsocial.errors import UserError
from jaxsocial.models import model_class
from jaxsocial.plugins.source import Source, Sources, read_sources
from jaxsocial.runtime.caches import cache_folder
from jaxsocial.runtime.paths import children, files_under, remove_if_empty, write_whole

CODE, TRUST = "code", "JAXSOCIAL_TRUST"
Entries = dict[str, dict[str, str]]  # the module and digest of each source, for the manifest


def plugin_names(config: Config) -> dict[str, str]:
    return model_class(config.model).plugins(config.model)


def current_sources(config: Config) -> Sources:
    """As the user's files are now."""
    return read_sources(plugin_names(config))


def entries(sources: Sources) -> Entries:
    return {key: {"module": own.module, "digest": own.digest} for key, own in sources.items()}


def clear(run: Path, listed: Entries) -> None:
    """Removes the copies of the `listed` sources, and leaves any other file."""
    for folder in (child for child in children(run / CODE) if child.name in listed):
        for file in files_under(folder):
            if file.suffix == ".py":
                file.unlink()
    remove_if_empty(run / CODE)


def store(run: Path, sources: Sources) -> None:
    for key, source in sources.items():
        for path, content in source.files.items():
            (run / CODE / key / path).parent.mkdir(parents=True, exist_ok=True)
            write_whole(run / CODE / key / path, content)


def trust(sources: Sources) -> None:
    for source in sources.values():
        _note(source).parent.mkdir(parents=True, exist_ok=True)
        _note(source).touch()


def stored_sources(run: Path, listed: Entries, keys: Iterable[str]) -> Sources:
    sources = {}
    for key in keys:
        folder, entry = run / CODE / key, listed.get(key, {})
        found = [file for file in files_under(folder) if file.suffix == ".py"]
        origins = {file.relative_to(folder).as_posix(): file for file in found}
        files = {path: file.read_bytes() for path, file in origins.items()}
        sources[key] = Source(entry.get("module", ""), files, origins)
        if sources[key].digest != entry.get("digest"):
            raise UserError(
                f"{folder} is not the source of {key} that the run was trained with. Put that "
                "back, or train the run again."
            )
    named = os.environ.get(TRUST, "").split(",")
    if not all(own.digest in named or _note(own).exists() for own in sources.values()):
        raise UserError(
            f"{run} needs Python code of its own for {' and '.join(sources)}, which you have not "
            f"trained with on this machine. Read {run / CODE}. To let it run, set "
            f"{TRUST}={','.join(own.digest for own in sources.values())}."
        )
    return sources


def _note(source: Source) -> Path:
    return cache_folder() / "trusted" / source.digest
