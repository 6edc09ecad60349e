"""Answers a decoder's requests, each on a thread of its own. The engine has them share its steps."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tensorsmith.errors import InputError
from tensorsmith.runtime.decoding import Piece
from tensorsmith.runtime.engine import Engine, decoder_of
from tensorsmith.serving.shipping import text_tensors as names
from tensorsmith.serving.shipping.python_backend.sampling import read_sampling
from tensorsmith.serving.shipping.python_backend.wire import Request, Response, Sender, Wire
from tensorsmith.signature import Batch

MOST_AT_ONCE = 256
"""Further requests wait in Triton's own queue."""
SECONDS_BETWEEN_LOOKS = 0.05
"""Asking whether a request was cancelled is a round trip to the server's process."""


@dataclass(frozen=True)
class Order:
    tokens: list[int]
    options: dict[str, Any]
    streams: bool
    echo: str
    """What the first text starts with."""
    extras: list[str]


class Texts:
    def __init__(self, wire: Wire, engine: Engine) -> None:
        self._wire = wire
        self._engine = engine
        self._room = threading.Semaphore(MOST_AT_ONCE)
        self._threads = ThreadPoolExecutor(MOST_AT_ONCE, "tensorsmith-text")

    def answer(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._room.acquire()
            self._threads.submit(self._serve, request, request.get_response_sender())

    def _serve(self, request: Request, sender: Sender) -> None:
        try:
            try:
                last = self._generate(request, sender)
            except Exception as error:
                last = self._wire.failure(error)
            self._wire.send(sender, last)
        finally:
            self._room.release()

    def _read(self, request: Request) -> Order:
        given = self._wire.inputs(request)
        text, flags = (
            _text(given, names.TEXT),
            {name: bool(given[name][0]) for name in given if given[name].dtype == bool},
        )
        if (text is None) == (names.IDS not in given):
            raise InputError(f"give one of the inputs {names.TEXT} and {names.IDS}")
        streams = flags.get(names.STREAM, False)
        echoes = not flags.get(names.EXCLUDE_INPUT, streams or text is None)
        if echoes and (streams or text is None):
            raise InputError(f"{names.EXCLUDE_INPUT} cannot be false for a stream, or with {names.IDS}")
        parameters = self._wire.parameters(request)
        # /generate answers with the request's `id`, and passes that on as a parameter too.
        parameters.pop("id", None)
        return Order(
            decoder_of(self._engine).prompts.one(given[names.IDS] if text is None else text),
            read_sampling(parameters, _text(given, names.SAMPLING)),
            streams,
            text if text and echoes else "",
            [spec.name for spec in names.ON_REQUEST if flags.get(f"return_{spec.name}")],
        )

    def _generate(self, request: Request, sender: Sender) -> Response:
        """Sends every response but the last, which it returns."""
        order = self._read(request)
        unsent: list[Piece] = []
        looked = time.monotonic()
        with self._engine.stream(order.tokens, **order.options) as stream:
            for piece in stream:
                unsent.append(piece)
                if piece.finish_reason:
                    break
                if order.streams:
                    response = self._wire.response(request, _outputs(order, [unsent.pop()]))
                    self._wire.send(sender, response, last=False)
                if time.monotonic() - looked > SECONDS_BETWEEN_LOOKS:
                    if sender.is_cancelled():
                        return self._wire.cancelled()
                    looked = time.monotonic()
        return self._wire.response(request, _outputs(order, unsent))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown()


def _text(given: Batch, name: str) -> str | None:
    try:
        return bytes(given[name][0]).decode() if name in given else None
    except UnicodeDecodeError as error:
        raise InputError(f"input {name!r} is not valid UTF-8 at byte {error.start}") from None


def _outputs(order: Order, pieces: Sequence[Piece]) -> Batch:
    tokens = [token for piece in pieces for token in piece.token_ids]
    values = {
        names.TEXT_OUTPUT: [(order.echo + "".join(piece.text for piece in pieces)).encode()],
        # vLLM's backend, too, writes "None" until the end.
        "finish_reason": [str(pieces[-1].finish_reason).encode()],
        "num_input_tokens": [len(order.tokens)],
        "num_output_tokens": [len(tokens)],
        "token_ids": tokens,
    }
    wanted = (names.TEXT_OUTPUT, *order.extras)
    return {
        spec.name: np.array(values[spec.name], spec.dtype) for spec in names.OUTPUTS if spec.name in wanted
    }
