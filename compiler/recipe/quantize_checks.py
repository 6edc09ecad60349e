"""What the keys of `quantize` need of one another, and of the recipe's GPU targets."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsmith.compiler.recipe.sections import AUTO, GENERATED, QuantizeSection, Recipe
from tensorsmith.errors import RecipeError
from tensorsmith.gpu import GPU_TARGETS
from tensorsmith.targets.gpu.layers import check_formats
from tensorsmith.targets.tensorrt.builders import read_gpu

KEY = ("passes", "quantize")
INTEGERS = {"int8", "int4"}


def check_quantize(recipe: Recipe) -> Iterator[RecipeError]:
    if (quantize := recipe.passes.quantize) is None:
        return
    if quantize.weights == AUTO and quantize.activations in ("int8", "fp8"):
        # `check_auto` refuses that.
        return
    formats: set[str] = {quantize.precision, *quantize.layers.values()}
    errors = [*_check_gpus(recipe, formats), *_check_keys(quantize, formats)]
    yield from errors or _check_gpu_activations(recipe, quantize, formats)


def _check_keys(quantize: QuantizeSection, formats: set[str]) -> Iterator[RecipeError]:
    def needs(name: str, kind: str, choices: str) -> RecipeError:
        return RecipeError(
            f"{name}: {getattr(quantize, name)} needs {kind} weights, but weights is {quantize.weights}. "
            f"Set weights to {choices}, or remove {name}",
            key=(*KEY, name),
        )

    if quantize.activations == "int8" and not formats & INTEGERS:
        yield needs("activations", "integer", "int8 or int4")
    if quantize.activations == "fp8" and "fp8" not in formats:
        yield needs("activations", "fp8", "fp8")
    if not formats & {*INTEGERS, "fp8"}:
        if quantize.method not in (None, "rtn"):
            yield needs("method", "integer or fp8", "int8, int4 or fp8")
        for name in ("block_size", "block_sizes", "hold_out"):
            if getattr(quantize, name):
                yield needs(name, "integer or fp8", "int8, int4 or fp8")
    elif quantize.method == "smooth" and quantize.activations == "float":
        yield RecipeError(
            "method: smooth prepares activations for int8, but activations is float. "
            "Set activations to auto or int8, or use method: rtn",
            key=(*KEY, "method"),
        )
    elif quantize.method == "smooth" and quantize.activations == "auto" and not formats & INTEGERS:
        yield RecipeError(
            "method: smooth prepares activations for rounding, and fp8 layers round them only when asked. "
            "Set activations to fp8, or use method: rtn",
            key=(*KEY, "method"),
        )


def _check_gpus(recipe: Recipe, formats: set[str]) -> Iterator[RecipeError]:
    named = recipe.targets["tensorrt"].gpus if "tensorrt" in recipe.targets else None
    try:
        check_formats(formats, list(dict.fromkeys(map(read_gpu, named or ()))))
    except RecipeError as error:
        yield error


def _check_gpu_activations(
    recipe: Recipe, quantize: QuantizeSection, formats: set[str]
) -> Iterator[RecipeError]:
    """A GPU's 8-bit product takes one scale for its input, known beforehand, and one for each output."""
    asked = quantize.activations
    target = next((name for name in recipe.targets if name in GPU_TARGETS), None)
    if target is None or asked not in ("int8", "fp8"):
        return
    subject = f"activations: {asked} on the {target} target"
    nearest = "set activations to auto, with which a GPU keeps them in its float type"
    if asked not in formats:
        yield RecipeError(
            f"{subject} needs int8 weights: a GPU multiplies int4 weights by floats only. The nearest is to "
            f"{nearest}",
            key=(*KEY, "activations"),
        )
    elif quantize.block_size is not None:
        yield RecipeError(
            f"{subject} needs one weight scale for each output, and block_size asks for blocks. Remove block_size, "
            f"or {nearest}",
            key=(*KEY, "block_size"),
        )
    elif not recipe.data.calibration:
        yield RecipeError(
            f"{subject} needs calibration data, to fix their scales. Set data.calibration (for a decoder it may be "
            f"{GENERATED}), or {nearest}",
            key=(*KEY, "activations"),
        )
