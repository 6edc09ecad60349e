"""The JSON Schema that editors complete and check recipes with. `recipe.schema.json` is a saved copy."""

from __future__ import annotations

from typing import Any

from tensorsmith.compiler.recipe.sections import Recipe


def json_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    sections = schema["$defs"]
    for section in (schema, *sections.values()):
        for entry in section["properties"].values():
            entry.pop("title", None)
        if "required" not in section:
            # To YAML, a key with nothing under it is null.
            section["type"] = ["object", "null"]
    # These two defaults depend on the rest of the recipe.
    del schema["properties"]["name"]["default"]
    del sections["QuantizeTablesSection"]["properties"]["default"]["default"]
    sections["ModelSection"] |= {"type": "object", "oneOf": [_has(kind) for kind in ("torch", "hf", "onnx")]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "tensorsmith recipe",
        "if": {"properties": {"model": _has("torch")}},
        "then": {"required": ["inputs"]},
    }


def _has(key: str) -> dict[str, Any]:
    return {"required": [key], "properties": {key: {"type": "string"}}}
