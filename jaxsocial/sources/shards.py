"""Which of a source's clips a process prepares, and on which devices."""

import os
import re
from typing import NamedTuple

from jaxsocial.errors import UserError
from jaxsocial.runtime.cluster import LOCAL_DEVICES, PROCESS, PROCESSES

KEY = "shard"


class Share(NamedTuple):
    number: int
    total: int

    @property
    def name(self) -> str:
        return f"{self.number}-of-{self.total}"

    def places(self, clips: int) -> range:
        """One stretch, so that the join can keep the files that the share wrote."""
        return range(clips * self.number // self.total, clips * (self.number + 1) // self.total)


def read_share(shard: object) -> Share:
    """The key's share, divided further among the processes that the environment names."""
    outer = inner = Share(0, 1)
    if shard is not None:
        outer = _parse(str(shard), f"'{KEY}' must be I/N")
    if processes := os.environ.get(PROCESSES, "").strip():
        inner = _parse(
            f"{os.environ.get(PROCESS, '')}/{processes}", f"{PROCESS}/{PROCESSES} must be I/N"
        )
    return Share(outer.number * inner.total + inner.number, outer.total * inner.total)


def _parse(text: str, rule: str) -> Share:
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"{rule}, with I from 0 to N - 1, such as 0/4; got '{text}'.")
    return Share(int(match[1]), int(match[2]))


def use_own_devices() -> None:
    """Shares need no distributed runtime, which would otherwise do this."""
    if devices := os.environ.get(LOCAL_DEVICES, "").strip():
        import jax

        jax.config.update("jax_cuda_visible_devices", devices)
        jax.config.update("jax_rocm_visible_devices", devices)
