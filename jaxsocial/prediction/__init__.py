"""The steps of `predict`: finding inputs, reading, scoring, and writing the answers."""

from typing import Any

from jaxsocial.errors import UserError


class InputsFailed(UserError):
    """Some inputs could not be read. `result` has the others' `predictions`, and the `failures`."""

    def __init__(self, result: dict[str, Any]) -> None:
        super().__init__(result)
        self.result = result
        self.messages = [failure["error"] for failure in result["failures"]]

    def __str__(self) -> str:
        return "\n".join(self.messages)
