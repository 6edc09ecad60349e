"""What `place_tables` and `by_use` need of one another, and of the recipe's targets."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsmith.compiler.recipe.sections import Recipe
from tensorsmith.errors import RecipeError

KEY = ("passes", "place_tables")
LOG_KEY = (*KEY, "access_log")


def check_tables(recipe: Recipe) -> Iterator[RecipeError]:
    placing, narrowing = recipe.passes.place_tables, recipe.passes.quantize_tables
    if narrowing and not (placing and placing.access_log):
        asked = {("default",): narrowing.default} | {("tables", n): f for n, f in narrowing.tables.items()}
        if key := next((key for key, format in asked.items() if format == "by_use"), None):
            yield RecipeError(
                "by_use needs to know which rows are hot. Name a log of real inputs under passes, as in "
                "place_tables: {access_log: log/}, or use one precision such as int8",
                key=("passes", "quantize_tables", *key),
            )
    if placing is None:
        return
    if not placing.access_log and not placing.memory:
        yield RecipeError(
            "place_tables needs access_log, memory or both. Write it as in "
            "place_tables: {access_log: log/, memory: 256MiB}, or remove the key",
            key=KEY,
        )
    elif placing.memory and list(recipe.targets) == ["onnx"]:
        yield RecipeError(
            "the onnx target cannot bound memory, since standard operators need the whole table. "
            "Add the cpu target, or remove memory",
            key=(*KEY, "memory"),
        )
    elif placing.layout == "interleaved" and "cpu" not in recipe.targets and not placing.memory:
        yield RecipeError(
            "only the native kernel reads layout: interleaved, and no target here uses it. "
            "Add the cpu target, or remove layout",
            key=(*KEY, "layout"),
        )
