"""All that is used of Triton's Python interface: a request's tensors and parameters in, responses out."""

from __future__ import annotations

import json
import traceback
from typing import Any

import numpy as np

from tensorsmith.errors import InputError, RunError, TensorsmithError
from tensorsmith.signature import Batch

Request = Any
Response = Any
Sender = Any


class Wire:
    def __init__(self, api: Any) -> None:
        """`api` is the module `triton_python_backend_utils`."""
        self._api = api
        probe = np.arange(3)
        # A backend built for NumPy 1 reads NumPy 2's element size as 0, and repeats each input's first element.
        received = api.Tensor.from_dlpack("probe", api.Tensor("probe", probe).to_dlpack())
        if not np.array_equal(received.as_numpy(), probe):
            raise RunError(
                f"this Triton's Python backend garbles the arrays of NumPy {np.__version__}. Use Triton 24.11 or "
                "later, or run in its Python: pip install 'numpy<2'"
            )

    def inputs(self, request: Request) -> Batch:
        """Copies, which outlive the request."""
        return {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}

    def parameters(self, request: Request) -> dict[str, object]:
        try:
            given = json.loads(request.parameters())
        except ValueError:
            raise InputError("the request's parameters are not valid UTF-8 text and finite numbers") from None
        return {key: value for key, value in given.items() if not key.startswith("triton_")}

    def response(self, request: Request, outputs: Batch) -> Response:
        """Only what was asked for. Given any other output, a sender's client waits for ever."""
        wanted = request.requested_output_names()
        tensors = [self._api.Tensor(name, array) for name, array in outputs.items() if name in wanted]
        return self._api.InferenceResponse(tensors)

    def failure(self, error: Exception) -> Response:
        kinds = self._api.TritonError
        if not isinstance(error, TensorsmithError):
            self._api.Logger.log_error("".join(traceback.format_exception(error)))
        message = str(error) if isinstance(error, TensorsmithError) else f"internal error: {error!r}"
        return self._error(message, kinds.INVALID_ARG if isinstance(error, InputError) else kinds.INTERNAL)

    def cancelled(self) -> Response:
        return self._error("the request was cancelled", self._api.TritonError.CANCELLED)

    def send(self, sender: Sender, response: Response, *, last: bool = True) -> None:
        """A response that cannot be sent, for want of shared memory say, must not end the thread that sends it."""
        try:
            sender.send(response, self._api.TRITONSERVER_RESPONSE_COMPLETE_FINAL if last else 0)
        except Exception as error:
            if not last:
                raise RunError(f"a response could not be sent: {error}") from None
            self._api.Logger.log_error(f"a response could not be sent: {error}")

    def _error(self, message: str, code: object) -> Response:
        text = message.encode(errors="backslashreplace").decode()
        return self._api.InferenceResponse(error=self._api.TritonError(text, code))
