"""What the keys under `adapters` need of one another."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsmith.compiler.recipe.sections import AdaptersSection, Recipe, RouterSection
from tensorsmith.errors import RecipeError
from tensorsmith.settings.values import suggest

SWITCH_KEYS = ("router", "max_rank", "layers", "resident", "dtype")
ROUTED_DECODER = (
    "a router chooses once for each row of a batch, and this model is a decoder. Remove the router, and name each "
    "prompt's adapter with `adapters=`"
)


def check_adapters(recipe: Recipe) -> Iterator[RecipeError]:
    if (adapters := recipe.adapters) is None:
        return
    for name in adapters.lora:
        if not name.strip():
            yield RecipeError("an adapter's name is empty. Give it one", key=("adapters", "lora", name))
    if adapters.mode == "merge":
        yield from _check_merge(adapters)
    elif adapters.router and recipe.passes.page_kv:
        yield RecipeError(ROUTED_DECODER, key=("adapters", "router"))
    elif adapters.router:
        yield from _check_router(adapters, adapters.router)


def _check_merge(adapters: AdaptersSection) -> Iterator[RecipeError]:
    if len(adapters.lora) != 1:
        yield RecipeError(
            f"mode: merge folds in exactly one adapter, and lora names {len(adapters.lora) or 'none'}. "
            "Name one, or use mode: switch",
            key=("adapters", "lora"),
        )
    for key in SWITCH_KEYS:
        if key in adapters.model_fields_set:
            yield RecipeError(
                f"adapters.{key} is for mode: switch, and a merged adapter is part of the weights. Remove the key",
                key=("adapters", key),
            )


def _check_router(adapters: AdaptersSection, router: RouterSection) -> Iterator[RecipeError]:
    names, key = list(adapters.lora), ("adapters", "router")
    if not names:
        yield RecipeError(
            "the router has no adapters to choose among. Name them under adapters.lora", key=key
        )
        return
    if router.fallback is not None and router.fallback not in names:
        yield RecipeError(
            f"fallback is {router.fallback!r}, which is not in lora. {suggest(router.fallback, names)}"
            f"Name one of {', '.join(names)}, or remove the key to fall back on the base model",
            key=(*key, "fallback"),
        )
    if router.top_k > len(names):
        yield RecipeError(
            f"top_k is {router.top_k}, and lora names only {len(names)}. Lower it", key=(*key, "top_k")
        )
    if adapters.resident <= len(names):
        yield RecipeError(
            f"resident is {adapters.resident}, and the router keeps its {len(names)} heads in memory, which leaves "
            f"no room to load or replace one. Set it to {len(names) + 1} or more, or remove the key",
            key=("adapters", "resident"),
        )
