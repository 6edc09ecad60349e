"""The JSON Schemas of the protocol's messages, for the model at hand."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from tensorsmith.serving.http.errors import Schema
from tensorsmith.serving.inference.parameters import LABELS, LONGEST_TEXT
from tensorsmith.serving.inference.tensors import datatype_of
from tensorsmith.signature import Signature, TensorSpec
from tensorsmith.synthetic import synthetic_batch

MOST_IN_EXAMPLE = 4096
STRING: Schema = {"type": "string"}
TEXT: Schema = {"type": ["string", "null"], "maxLength": LONGEST_TEXT}
SWITCH: Schema = {"type": ["boolean", "null"]}
SIZE: Schema = {"type": "integer", "minimum": 0}


def record(properties: Mapping[str, Schema], required: Iterable[str] | None = None) -> Schema:
    """By default every property is required."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties if required is None else required),
        "additionalProperties": False,
    }


def list_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


TENSORS = list_of(record({"name": STRING, "datatype": STRING, "shape": list_of({"type": "integer"})}))
SERVER = record({"name": STRING, "version": STRING, "extensions": list_of(STRING)})
MODEL = record(
    {"name": STRING, "versions": list_of(STRING), "platform": STRING, "inputs": TENSORS, "outputs": TENSORS}
)


def request_schema(
    name: str, signature: Signature, inputs: Collection[TensorSpec], adapters: Sequence[str]
) -> Schema:
    parameters: dict[str, Schema] = {
        "adapter": {"enum": [*adapters, None]},
        "timeout": {"type": ["integer", "null"], "minimum": 0, "description": "In microseconds."},
        "binary_data_output": SWITCH,
        **{label: {**TEXT, "type": ["string", "integer", "null"]} for label in LABELS},
    }
    output = {
        "name": {"enum": [spec.name for spec in signature.outputs]},
        "parameters": _or_null(record({"binary_data": SWITCH}, ())),
    }
    properties: dict[str, Schema] = {
        "id": TEXT,
        "model_name": {"enum": [name, None]},
        "parameters": _or_null(record(parameters, ())),
        "inputs": {**list_of({"anyOf": [_input(spec) for spec in inputs]}), "maxItems": len(inputs)},
        "outputs": _or_null(list_of(record(output, ["name"]))),
    }
    return {**record(properties, ["inputs"]), "examples": _examples(signature)}


def reply_schema(signature: Signature) -> Schema:
    output = {
        "name": {"enum": [spec.name for spec in signature.outputs]},
        "datatype": STRING,
        "shape": list_of(SIZE),
        "data": list_of({"type": ["number", "boolean"]}),
    }
    properties = {
        "model_name": STRING,
        "model_version": STRING,
        "outputs": list_of(record(output)),
        "id": STRING,
        "parameters": {"type": "object"},
    }
    return record(properties, ["model_name", "model_version", "outputs"])


def _or_null(schema: Schema) -> Schema:
    return {**schema, "type": [schema["type"], "null"]}


def _input(spec: TensorSpec) -> Schema:
    shape = {"type": "array", "minItems": len(spec.shape), "maxItems": len(spec.shape)}
    if spec.shape:
        shape["prefixItems"] = [{"const": size} if isinstance(size, int) else SIZE for size in spec.shape]
    nested = flat = list_of(_value(spec))
    for _ in spec.shape[1:]:
        nested = list_of(nested)
    properties: dict[str, Schema] = {
        "name": {"const": spec.name},
        "datatype": {"const": datatype_of(spec)},
        "shape": shape,
        "data": _or_null(flat) if nested is flat else {"anyOf": [_or_null(flat), nested]},
        "parameters": _or_null(record({"binary_data_size": _or_null(SIZE)}, ())),
    }
    return record(properties, ["name", "datatype", "shape"])


def _value(spec: TensorSpec) -> Schema:
    dtype = np.dtype(spec.dtype)
    if dtype.kind not in "iu":
        return {"type": "boolean" if dtype.kind == "b" else "number"}
    low, high = spec.id_range or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"type": "integer", "minimum": low, "maximum": high}


def _examples(signature: Signature) -> list[object]:
    """The least request, unless even that is long."""
    least = {name: max(1, axis.min) for name, axis in signature.axes.items()}
    sizes = [
        [least.get(size, 1) if isinstance(size, str) else size for size in spec.shape]
        for spec in signature.inputs
    ]
    if sum(map(math.prod, sizes)) > MOST_IN_EXAMPLE:
        return []
    batch = synthetic_batch(signature, least)
    inputs = [
        {
            "name": spec.name,
            "datatype": datatype_of(spec),
            "shape": array.shape,
            "data": array.ravel().tolist(),
        }
        for spec in signature.inputs
        for array in [batch[spec.name]]
    ]
    return [{"inputs": inputs}]
