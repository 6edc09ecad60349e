"""How a failure is worded for a client."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorsmith.errors import TensorsmithError

LONGEST_MESSAGE = 2000

Schema = Mapping[str, Any]


@dataclass(frozen=True)
class ErrorForm:
    """A protocol's own body for a failure."""

    content: Callable[[int, str, BaseException], object]
    """From the status, the message and the error."""
    schema: Schema


PLAIN = ErrorForm(
    lambda status, message, error: {"error": message},
    {"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}},
)


def message_of(error: BaseException) -> str:
    """Valid text of a bounded length, whatever it quotes."""
    if not isinstance(error, TensorsmithError):
        return f"internal error ({type(error).__name__}). This is a fault in tensorsmith; please report it"
    text = str(error)
    if len(text) > LONGEST_MESSAGE:
        text = f"{text[: LONGEST_MESSAGE // 2]} ... {text[-LONGEST_MESSAGE // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
