"""Answers requests for tensors, joined as our own server joins them."""

from __future__ import annotations

import reprlib
import threading
from collections.abc import Sequence
from queue import Queue
from typing import Self

import numpy as np

from tensorsmith.artifact.manifest import Manifest
from tensorsmith.errors import InputError
from tensorsmith.runtime.engine import Engine
from tensorsmith.serving import joining
from tensorsmith.serving.shipping.python_backend.wire import Request, Response, Sender, Wire
from tensorsmith.signature import Batch

MOST_WAITING = 256
"""Further requests wait in Triton's own queue."""


class Batches:
    """For the requests of one call, which Triton's dynamic batcher has gathered."""

    def __init__(self, wire: Wire, engine: Engine, manifest: Manifest, *, wrapped: bool) -> None:
        self._wrapped = wrapped
        self._wire = wire
        self._engine = engine
        self._joiner = joining.Joiner(
            manifest.signature, routed=bool(manifest.adapters and manifest.adapters.routed)
        )
        self._scalars = [spec.name for spec in manifest.signature.inputs if not spec.shape]

    def answer(self, requests: Sequence[Request]) -> list[Response]:
        responses: dict[int, Response] = {}
        waiting: dict[int, joining.Request] = {}
        for number, request in enumerate(requests):
            try:
                waiting[number] = self._admit(request)
            except Exception as error:
                responses[number] = self._wire.failure(error)
        while numbers := list(waiting):
            taken = [numbers[place] for place in self._joiner.take(list(waiting.values()))]
            try:
                outcomes = self._joiner.run(self._engine.run, [waiting.pop(number) for number in taken])
                for number, outcome in zip(taken, outcomes, strict=True):
                    responses[number] = self._respond(requests[number], outcome)
            except Exception as error:
                responses.update({number: self._wire.failure(error) for number in taken})
        return [responses[number] for number in range(len(requests))]

    def _admit(self, request: Request) -> joining.Request:
        inputs, parameters = self._wire.inputs(request), self._wire.parameters(request)
        adapter = parameters.pop("adapter", None)
        if parameters:
            raise InputError(
                f"the parameter {reprlib.repr(min(parameters))} is not honoured. There is only adapter"
            )
        if not isinstance(adapter, str | None):
            raise InputError(f"an adapter's name is a string; got {reprlib.repr(adapter)}")
        if self._wrapped:
            if (size := len(next(iter(inputs.values())))) != 1:
                raise InputError(
                    f"each tensor has a first axis of size 1 before its own; got the size {size}"
                )
            inputs = {name: array[0] for name, array in inputs.items()}
        for name in self._scalars:
            inputs[name] = inputs[name].reshape(())
        return self._joiner.admit(inputs, adapter)

    def _respond(self, request: Request, outcome: Batch | Exception) -> Response:
        """Triton has no scalars, so one gets the shape [1]."""
        if isinstance(outcome, Exception):
            return self._wire.failure(outcome)
        whole = {name: np.ascontiguousarray(array) for name, array in outcome.items()}
        return self._wire.response(
            request, {name: array[None] for name, array in whole.items()} if self._wrapped else whole
        )


class QueuedBatches:
    """For tensors that Triton cannot batch, so that it passes requests on one by one.

    Those that arrive while a batch runs make the next, and one that finds the engine idle runs at once.
    """

    def __init__(self, wire: Wire, batches: Batches) -> None:
        self._wire = wire
        self._batches = batches
        self._waiting: Queue[tuple[Request, Sender] | None] = Queue(MOST_WAITING)
        self._thread = threading.Thread(target=self._work, name="tensorsmith-batches", daemon=True)
        self._thread.start()

    def answer(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._waiting.put((request, request.get_response_sender()))

    def _work(self) -> None:
        while self._answer_waiting():
            pass

    def _answer_waiting(self) -> bool:
        """Keeps no request afterwards, since Triton cannot unload a model while one lives."""
        taken = [self._waiting.get()]
        taken += [self._waiting.get() for _ in range(self._waiting.qsize())]
        pairs = [each for each in taken if each]
        responses = self._batches.answer([request for request, _ in pairs])
        for (_, sender), response in zip(pairs, responses, strict=True):
            self._wire.send(sender, response)
        return taken[-1] is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._waiting.put(None)
        self._thread.join()
