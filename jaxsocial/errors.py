"""The one exception for mistakes that a user can mend."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the file, line or key, and the mend."""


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
