"""What `auto` needs of the rest of a recipe."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsmith.compiler.recipe.sections import Recipe
from tensorsmith.errors import RecipeError

KEY = ("passes", "auto")


def check_auto(recipe: Recipe) -> Iterator[RecipeError]:
    passes = recipe.passes
    if passes.auto and not passes.searched:
        yield RecipeError(
            "passes.auto steers a search, and no pass asks for one. Add quantize: auto or quantize_tables: auto, "
            "or remove the key",
            key=KEY,
        )
    elif passes.auto and passes.auto.goal == "truest" and passes.auto.max_size is None:
        yield RecipeError(
            "goal: truest needs a size limit, since the truest plan of all narrows nothing. Add one, as in "
            "max_size: 100MB",
            key=(*KEY, "goal"),
        )
    if (
        passes.quantize
        and "quantize" in passes.searched
        and passes.quantize.activations not in ("auto", "float")
    ):
        yield RecipeError(
            f"activations: {passes.quantize.activations} needs weights of that kind, and auto may choose others. "
            "Remove activations, with which the cpu target rounds the inputs of integer layers, or name the weights",
            key=("passes", "quantize", "activations"),
        )
