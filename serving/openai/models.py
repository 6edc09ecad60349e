"""The names that `model` takes: the recipe's, and each adapter's."""

from __future__ import annotations

from tensorsmith.runtime.engine import Engine, decoder_of
from tensorsmith.serving.openai.errors import UnknownModel


def adapter_for(model: str, engine: Engine) -> str | None:
    """None for the base model, whose name hides an adapter that has it too."""
    if model == engine.name:
        return None
    if model not in engine.list_adapters():
        raise UnknownModel(
            f"there is no model {model[:80]!r}. This server has {engine.name!r}, and /v1/models lists its adapters"
        )
    return model


def names(engine: Engine) -> list[str]:
    return list(dict.fromkeys([engine.name, *engine.list_adapters()]))


def describe(model: str, engine: Engine, created: int) -> dict[str, object]:
    return {
        "id": model,
        "object": "model",
        "created": created,
        "owned_by": "tensorsmith",
        "parent": None if model == engine.name else engine.name,
        "max_model_len": decoder_of(engine).record.longest,
    }
