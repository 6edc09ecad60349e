"""OpenAI's form of an error, and the refusals that fill in its `param` and `code`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tensorsmith.errors import InputError, TensorsmithError
from tensorsmith.runtime.decoding.prompts import TooLong
from tensorsmith.serving.calls import Refusal
from tensorsmith.serving.http.errors import ErrorForm


class BadParameter(InputError):
    def __init__(self, name: str | None, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.name, self.code = name, code


class UnknownModel(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(404, message)


@contextmanager
def blaming(parameter: str | None, other: type[TensorsmithError] = InputError) -> Iterator[None]:
    """An `InputError`, or the `other`, is the fault of `parameter`."""
    try:
        yield
    except TooLong as error:
        # Clients shorten a conversation and try again when they see this code, or LangChain these words.
        raise BadParameter(parameter, f"the prompt is too long: {error}", "context_length_exceeded") from None
    except (InputError, other) as error:
        raise BadParameter(parameter, str(error)) from None


def _content(status: int, message: str, error: BaseException) -> object:
    parameter, code = None, "invalid_api_key" if status == 401 else None
    if isinstance(error, UnknownModel):
        parameter, code = "model", "model_not_found"
    elif isinstance(error, BadParameter):
        parameter, code = error.name, error.code
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


_FIELDS = {
    "message": {"type": "string"},
    "type": {"type": "string"},
    "param": {"type": ["string", "null"]},
    "code": {"type": ["string", "null"]},
}
FORM = ErrorForm(
    _content,
    {
        "type": "object",
        "required": ["error"],
        "properties": {"error": {"type": "object", "required": list(_FIELDS), "properties": _FIELDS}},
    },
)
