"""The exception for mistakes that a user can fix, and the ways in which a process ends."""

import difflib
import os
from collections.abc import Iterable
from typing import Any, NoReturn

# Exit statuses. A process that a signal stopped ends with 128 plus the signal's number.
EXIT_CRASHED = 1
EXIT_USAGE = 2
EXIT_LOST = 75  # sysexits' "temporary failure": try again


class UserError(ValueError):
    """An error in the user's input. The message names the file, line or key, and the fix."""


class InputsFailed(UserError):
    """Some inputs could not be read. `result` has the others' `predictions`, and the `failures`."""

    def __init__(self, result: dict[str, Any]) -> None:
        super().__init__(result)
        self.result = result
        self.messages = [failure["error"] for failure in result["failures"]]

    def __str__(self) -> str:
        return "\n".join(self.messages)


def unknown(kind: str, name: object, known: Iterable[str], where: str = "") -> UserError:
    """Returns the error for a name that is not among `known`, which offers the nearest one."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    listed = ", ".join(choices[:30]) + (", ..." if len(choices) > 30 else "")
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {listed}."
    return UserError(f"{where + ': ' if where else ''}Unknown {kind} '{name}'. {hint}")


def refuse_newer_format(path: object, stored: int, supported: int) -> None:
    """Raises a `UserError` if the `stored` format version is past the `supported` one."""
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
