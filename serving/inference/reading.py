"""Reads the body of an inference request."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tensorsmith.artifact.manifest import Manifest
from tensorsmith.decoder import INPUT_IDS
from tensorsmith.errors import InputError
from tensorsmith.runtime.admission import MASK
from tensorsmith.serving.calls import Call
from tensorsmith.serving.http.bodies import parse_object
from tensorsmith.serving.inference.parameters import (
    read_list,
    read_object,
    read_outputs,
    read_parameters,
    read_text,
)
from tensorsmith.serving.inference.tensors import Layout, layout_of
from tensorsmith.signature import Array, Batch, TensorSpec

JSON_LENGTH = "Inference-Header-Content-Length"
PLAIN_KEYS = frozenset({"id", "inputs"})
KEYS = PLAIN_KEYS | {"model_name", "parameters", "outputs"}
INPUT_KEYS = frozenset({"name", "datatype", "shape", "parameters", "data"})
MOST_LAYOUTS = 4096


class _Tail:
    """The binary tensors, which follow the JSON in the order of their inputs."""

    def __init__(self, body: bytes, length: bytes) -> None:
        if not (length.isdigit() and len(length) < 20 and 0 < int(length) <= len(body)):
            raise InputError(
                f"{JSON_LENGTH} is {reprlib.repr(length.decode('latin-1'))}, and the body has {len(body):,} bytes. "
                "Give the length of the JSON at its start"
            )
        self._body, self.at = body, int(length)

    def take(self, name: str, size: int) -> bytes:
        """A copy, which is aligned as a view would not be."""
        raw = self._body[self.at : self.at + size]
        if len(raw) < size:
            raise InputError(
                f"input {name!r} has a binary_data_size of {size:,}, and {len(raw):,} bytes are left in the body. "
                "Send them all"
            )
        self.at += size
        return raw

    def finish(self) -> None:
        if left := len(self._body) - self.at:
            raise InputError(
                f"the body ends with {left:,} bytes that no input takes. Check each binary_data_size, and "
                f"{JSON_LENGTH}"
            )


class Reader:
    """Good for every artifact that may replace `manifest`'s, since they all have one interface."""

    def __init__(self, manifest: Manifest) -> None:
        self._name = manifest.name
        self.inputs = {spec.name: spec for spec in manifest.signature.inputs}
        if manifest.decoder:
            self.inputs[MASK] = TensorSpec(MASK, "int64", self.inputs[INPUT_IDS].shape)
        self._all = dict.fromkeys((spec.name for spec in manifest.signature.outputs), False)
        # Typed, since 1, 1.0 and true are equal.
        self._layout = lru_cache(MOST_LAYOUTS, typed=True)(self._find_layout)

    def read(
        self, body: bytes, json_length: bytes | None, start: float, deadline: float
    ) -> tuple[Call, Mapping[str, bool]]:
        """The call, and the outputs wanted with whether each is binary. An input may be missing."""
        tail = None if json_length is None else _Tail(body, json_length)
        text = body if tail is None else body[: tail.at]
        request = parse_object(text)
        call = Call(
            self._read_inputs(request.get("inputs"), tail, b"true" in text or b"false" in text), deadline
        )
        call.id = read_text(request.get("id"), "id")
        if request.keys() <= PLAIN_KEYS:
            return call, self._all
        read_object(request, "the request", KEYS)
        if (name := request.get("model_name")) not in (None, self._name):
            raise InputError(
                f"model_name is {reprlib.repr(name)}, and the path says {self._name!r}. Leave it out"
            )
        binary = read_parameters(request.get("parameters"), call, start)
        return call, read_outputs(request.get("outputs"), self._all, binary=binary)

    def _read_inputs(self, entries: Any, tail: _Tail | None, careful: bool) -> Batch:
        inputs: Batch = {}
        for entry in read_list(entries, "inputs"):
            try:
                shape = entry["shape"]
                layout = (
                    self._layout(entry["name"], entry["datatype"], *shape) if type(shape) is list else None
                )
            except (KeyError, TypeError):
                layout = None
            if layout is None:
                raise InputError(
                    f"an input is {reprlib.repr(entry)}. Expected an object with a name, a datatype, a shape (a list "
                    "of sizes) and data"
                )
            if layout.name in inputs:
                raise InputError(f"input {layout.name!r} is given twice. Give it once")
            if len(entry) == 4 and "data" in entry:
                inputs[layout.name] = layout.from_json(entry["data"], careful=careful)
            else:
                inputs[layout.name] = _read_input(entry, layout, tail)
        if tail:
            tail.finish()
        return inputs

    def _find_layout(self, name: Any, datatype: object, *shape: object) -> Layout:
        if (spec := self.inputs.get(name)) is None:
            expected = ", ".join(f"{each.name}: {each.describe()}" for each in self.inputs.values())
            raise InputError(f"unknown input {reprlib.repr(name)}. Expected {expected}")
        return layout_of(spec, datatype, shape)


def _read_input(entry: Mapping[str, Any], layout: Layout, tail: _Tail | None) -> Array:
    name = layout.name
    read_object(entry, f"input {name!r}", INPUT_KEYS)
    options = read_object(entry.get("parameters"), f"the parameters of input {name!r}", ("binary_data_size",))
    data, size = entry.get("data"), options.get("binary_data_size")
    if (data is None) == (size is None):
        raise InputError(f"input {name!r} needs either data or parameters.binary_data_size. Give one of them")
    if size is None:
        return layout.from_json(data, careful=True)
    if type(size) is not int or size != layout.count * layout.dtype.itemsize:
        raise InputError(
            f"input {name!r} has a binary_data_size of {reprlib.repr(size)}, and {layout.datatype} "
            f"{list(layout.shape)} takes {layout.count * layout.dtype.itemsize:,} bytes. Correct one of them"
        )
    if tail is None and size:
        raise InputError(f"input {name!r} is binary, and the header {JSON_LENGTH} is missing. Send it")
    return layout.from_bytes(tail.take(name, size) if tail else b"")
