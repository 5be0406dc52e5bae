"""Finds the folder of a sweep's run by all that decides its result."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from jaxsocial.config import Config
from jaxsocial.errors import UserError
from jaxsocial.paths import children
from jaxsocial.training.changes import fixed_settings
from jaxsocial.training.run import Run


def digest_of(config: Config, fingerprint: str, sources: dict[str, str]) -> str:
    """`sources` are the digests of plug-ins."""
    text = json.dumps([fixed_settings(config), fingerprint, sources], sort_keys=True)
    identity = json.loads(text, parse_int=float)  # a default of 0 is read back from YAML as 0.0
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


class Folders:
    """A folder's name ends in its digest; the rest tells only of the grid that first trained it.

    A jaxsocial with other settings gave the same run another digest. So where no name matches, the
    folders are asked: their stored configs, read now, have the new settings at their defaults.
    """

    def __init__(self, runs: Path) -> None:
        self._runs, self._unasked = runs, children(runs)
        self._paths = {path.name.rpartition("-")[2]: path for path in self._unasked}
        self._matched: set[Path] = set()

    def find(self, digest: str, name: str) -> Path:
        """The folder that holds this run, or else a new one that begins with `name`."""
        while digest not in self._paths and self._unasked:
            if (path := self._unasked.pop()) not in self._matched:
                with suppress(UserError):  # no run, a damaged one or a newer one
                    run = Run(path)
                    if run.planned == run.config:
                        own = digest_of(run.config, run.fingerprint, run.digests)
                        self._paths.setdefault(own, path)
        path = self._paths.setdefault(digest, self._runs / f"{name}-{digest}")
        self._matched.add(path)
        return path
