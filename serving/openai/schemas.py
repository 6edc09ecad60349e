"""The JSON Schemas of the routes' bodies and answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorsmith.serving.http.errors import Schema
from tensorsmith.serving.openai.parameters import Parameters

TEXT, COUNT = {"type": "string"}, {"type": "integer", "minimum": 0}


def _object(**required: Schema) -> Schema:
    return {"type": "object", "required": list(required), "properties": required}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _answer(kind: str, **content: Schema) -> Schema:
    reason, logprobs = {"enum": ["stop", "length"]}, {"type": ["object", "null"]}
    return _object(
        id=TEXT,
        object={"const": kind},
        created=COUNT,
        model=TEXT,
        choices=_list(_object(index=COUNT, finish_reason=reason, logprobs=logprobs, **content)),
        usage=_object(prompt_tokens=COUNT, completion_tokens=COUNT, total_tokens=COUNT),
    )


MODEL = _object(id=TEXT, object={"const": "model"}, created=COUNT, owned_by=TEXT, max_model_len=COUNT)
MODELS = _object(object={"const": "list"}, data=_list(MODEL))
COMPLETION = _answer("text_completion", text=TEXT)
CHAT = _answer("chat.completion", message=_object(role={"const": "assistant"}, content=TEXT))


def body_schema(parameters: type[Parameters], models: Sequence[str]) -> Schema:
    schema = parameters.model_json_schema()
    schema["properties"]["model"] = {"type": "string", "enum": list(models)}
    return dict(_inlined(schema, schema.pop("$defs")))


def _inlined(schema: Any, definitions: Mapping[str, Schema]) -> Any:
    """A reference would be looked up from the root of the whole description."""
    if isinstance(schema, list):
        return [_inlined(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items()}
