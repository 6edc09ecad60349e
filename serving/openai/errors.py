"""OpenAI's form of an error, and the refusals that fill in its `param` and `code`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tensorsmith.errors import InputError, TensorsmithError
from tensorsmith.serving.calls import Refusal
from tensorsmith.serving.http.errors import ErrorForm


class BadParameter(InputError):
    def __init__(self, name: str | None, message: str) -> None:
        super().__init__(message)
        self.name = name


class UnknownModel(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(404, message)


@contextmanager
def blaming(parameter: str, other: type[TensorsmithError] = InputError) -> Iterator[None]:
    """An `InputError`, or the `other`, is the fault of `parameter`."""
    try:
        yield
    except (InputError, other) as error:
        raise BadParameter(parameter, str(error)) from None


def _content(status: int, message: str, error: BaseException) -> object:
    parameter, code = None, "invalid_api_key" if status == 401 else None
    if isinstance(error, UnknownModel):
        parameter, code = "model", "model_not_found"
    elif isinstance(error, BadParameter):
        parameter = error.name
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
