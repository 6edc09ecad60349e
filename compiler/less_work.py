"""Gives each target the last graph, less the work that `skip_padding`, `skip_unread` and `share_inputs` find."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, replace

import onnx_ir as ir

from tensorsmith.compiler.recipe import Recipe
from tensorsmith.compiler.stages import LESS_WORK, choose_less_work, is_named, nothing_to_do
from tensorsmith.dialect import causal_attention, paged_attention
from tensorsmith.errors import RecipeError
from tensorsmith.gpu import GPU_TARGETS
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.less_work import SkipTokens
from tensorsmith.signature import Signature

KEY = ("passes", "share_inputs")
DECODER = (
    "a decoder's steps hold no padding and no row that is not read, and share prefixes through the cache"
)


@dataclass(frozen=True)
class Lessened:
    models: dict[str, ir.Model]
    """By target."""
    logs: list[PassLog]
    """Of the passes that did or declined anything."""


def lessen(recipe: Recipe, model: ir.Model, signature: Signature) -> Lessened:
    """Raises `RecipeError` for a pass that the recipe names and that changes no target's graph."""
    asked = _asked(recipe, model)
    best, found = _apply(recipe, model, signature, asked)
    graphs, models = {asked: best, (): model}, dict[str, ir.Model]()
    logs = {name: found.get(name) or PassLog(name) for name in LESS_WORK}
    for target in recipe.targets:
        taken = tuple(name for name in asked if not _obstacle(recipe, name, target))
        if taken not in graphs:
            graphs[taken], _ = _apply(recipe, model, signature, taken)
        models[target] = graphs[taken]
    for name, log in logs.items():
        obstacles = {target: why for target in recipe.targets if (why := _obstacle(recipe, name, target))}
        for target, reason in obstacles.items() if log.applied else ():
            log.decline("the whole pass", f"the target {target}", reason)
        cause = DECODER if _decodes(model) else None
        if len(obstacles) == len(recipe.targets):
            cause = next(iter(obstacles.values()))
            log.applied.clear()
            log.notes.clear()
        if is_named(recipe, name) and not log.applied:
            raise nothing_to_do(log, cause)
    return Lessened(models, [log for log in logs.values() if log.applied or log.declined])


def for_trial(recipe: Recipe, model: ir.Model, signature: Signature) -> ir.Model:
    """`model` with the passes that any target takes, or `model` itself if they change nothing."""
    names = [
        name
        for name in _asked(recipe, model)
        if any(not _obstacle(recipe, name, each) for each in recipe.targets)
    ]
    return _apply(recipe, model, signature, tuple(names))[0]


def check_less_work(recipe: Recipe, model: ir.Model, signature: Signature) -> None:
    """Refuses before the slow stages what `lessen` would refuse after them."""
    if any(is_named(recipe, name) for name in LESS_WORK):
        lessen(recipe, model, signature)


def _decodes(model: ir.Model) -> bool:
    return any(causal_attention.matches(node) or paged_attention.matches(node) for node in model.graph)


def _asked(recipe: Recipe, model: ir.Model) -> tuple[str, ...]:
    return () if _decodes(model) else tuple(name for name in LESS_WORK if getattr(recipe.passes, name))


def _apply(
    recipe: Recipe, model: ir.Model, signature: Signature, names: tuple[str, ...]
) -> tuple[ir.Model, dict[str, PassLog]]:
    logs: dict[str, PassLog] = {}
    for each in choose_less_work(recipe, model, signature, names):
        result = each(model)
        model = result.model if result.modified else model
        logs |= each.logs if isinstance(each, SkipTokens) else {each.name: each.log}
    return model, logs


def _obstacle(recipe: Recipe, name: str, target: str) -> str | None:
    if recipe.passes.split:
        return "a split's ranks exchange tensors whose shapes must follow from the inputs' shapes"
    if target in GPU_TARGETS:
        return (
            "a GPU engine is built for shapes that follow from the inputs' shapes, and not from their values"
        )
    if target == "onnx" and not is_named(recipe, name):
        return f"not every runtime takes shapes that depend on values. Write `{name}: true` to apply it there too"
    return None


def mark_shared(recipe: Recipe, signature: Signature) -> Signature:
    """A flat input brings its offsets along, and offsets bring all that they cut."""
    names, known = set(recipe.passes.share_inputs), [spec.name for spec in signature.inputs]
    cuts = {spec.offsets for spec in signature.inputs if spec.name in names} | names
    for number, name in enumerate(recipe.passes.share_inputs):
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1, cutoff=0)[0]
            problem = f"the model has no input {name!r}. Did you mean {nearest!r}? It has {', '.join(known)}"
        elif (spec := signature.input(name)).batch_axis is None and spec.offsets is None:
            problem = f"the input {name!r} has no batch axis, so all rows share it already. Remove it"
        elif spec.dtype in ("object", "bfloat16") or spec.dtype.startswith(("complex", "float8")):
            problem = f"the input {name!r} is {spec.dtype}, and its rows cannot be compared. Remove it"
        elif not signature.independent_rows:
            problem = "a row's answer depends on the other rows of its batch, so none can be left out. Remove the key"
        elif (fewest := signature.axes[signature.batch_name() or ""].lowest) > 1:
            problem = (
                f"the graph holds for {fewest} rows or more, since the model branches on that. Remove the key"
            )
        else:
            continue
        raise RecipeError(problem, key=(*KEY, number))
    return replace(
        signature,
        inputs=tuple(
            replace(spec, shared=spec.name in cuts or spec.offsets in names) for spec in signature.inputs
        ),
    )
