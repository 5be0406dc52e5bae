"""The one exception for mistakes that a user can mend, and the ways in which a process ends."""

import difflib
import os
from collections.abc import Iterable
from typing import Any, NoReturn

# Exit statuses. One that a signal stopped ends with 128 and the signal's number.
EXIT_CRASHED, EXIT_USAGE, EXIT_LOST = (
    1,
    2,
    75,
)  # the last is sysexits' "temporary failure": try again


class UserError(ValueError):
    """Bad input. The message names the file, line or key, and the mend."""


class InputsFailed(UserError):
    """Some inputs could not be read. `result` has the others' `predictions`, and the `failures`."""

    def __init__(self, result: dict[str, Any]) -> None:
        super().__init__(result)
        self.result = result
        self.messages = [failure["error"] for failure in result["failures"]]

    def __str__(self) -> str:
        return "\n".join(self.messages)


def unknown(kind: str, name: object, known: Iterable[str], where: str = "") -> UserError:
    """The error for a name that is not among `known`, offering the nearest one."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    listed = ", ".join(choices[:30]) + (", ..." if len(choices) > 30 else "")
    mend = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {listed}."
    return UserError(f"{where + ': ' if where else ''}Unknown {kind} '{name}'. {mend}")


def refuse_newer_format(path: object, stored: int, supported: int) -> None:
    if stored > supported:
        raise UserError(
            f"{path} has format version {stored}, and this jaxsocial reads up to version "
            f"{supported}. Upgrade jaxsocial."
        )


def hard_exit(message: str, status: int) -> NoReturn:
    """Ends the process from any thread, for when its main thread cannot be reached.

    All files are written so that they survive this, as they survive SIGKILL.
    """
    try:
        os.write(2, f"\n{message}\n".encode(errors="backslashreplace"))
    finally:
        os._exit(status)
