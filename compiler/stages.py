"""The passes that a recipe asks for, in the order in which they run, and the graph after each."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from tensorsmith.adapters import StoreFormat
from tensorsmith.compiler.recipe import PageKvSection, Recipe
from tensorsmith.decoder import DecoderRecord
from tensorsmith.dialect import linear
from tensorsmith.errors import RecipeError
from tensorsmith.gpu import GPU_TARGETS
from tensorsmith.graph import files
from tensorsmith.graph.builder import tensor_of
from tensorsmith.passes.adapt import Adapt
from tensorsmith.passes.base import LossyPass, Pass, PassLog
from tensorsmith.passes.fuse import Fuse
from tensorsmith.passes.less_work import PADDING, UNREAD, ShareInputs, SkipTokens
from tensorsmith.passes.page_kv import PageKV
from tensorsmith.passes.place_tables import Use
from tensorsmith.passes.quantize import Quantize
from tensorsmith.passes.quantize.plan import WeightPlan
from tensorsmith.passes.quantize_tables import QuantizeTables, TablePlan
from tensorsmith.passes.recognise import Recognise
from tensorsmith.passes.route import Route
from tensorsmith.progress import Progress
from tensorsmith.signature import Signature

NOTHING_TO_DO = {
    "fuse": "it found nothing to fold or join",
    "quantize": "the model has no float32 linear layer or convolution that it may narrow",
    "quantize_tables": "the model has no embedding table that it may narrow",
    "page_kv": "the model has no causal attention",
    PADDING: "no linear layer has positions that a mask hides from all that follows",
    UNREAD: "no linear layer is read at just some of its positions",
    ShareInputs.name: "no table or layer depends on those inputs alone",
}
LATE_PASSES = (LossyPass, Adapt, Route, PageKV)
"""They round the graph, or give it inputs that the source does not have."""
LESS_WORK = (ShareInputs.name, PADDING, UNREAD)
FEWEST_WEIGHTS = 1 << 20
"""Below this, finding a batch's tokens can take longer than it saves, so only a recipe that asks gets it."""


def choose_passes(recipe: Recipe, use: Mapping[str, Use]) -> tuple[list[Pass], list[LossyPass]]:
    """The passes that keep the answers, and then those that trade accuracy. `use` is the access log's."""
    from_onnx = recipe.model.onnx is not None
    tables, layers = recipe.passes.quantize_tables, recipe.passes.quantize
    plan = weight_plan(recipe)
    quantize = Quantize(plan, from_onnx=from_onnx) if layers else None
    tied = quantize.tied_precisions if quantize else None
    # A search gives joined layers one precision, so under its plan they are joined as they are here.
    joined = WeightPlan(plan.weights) if "quantize" in recipe.passes.searched else plan

    lossless = [
        Recognise(from_onnx=from_onnx),
        Fuse(from_onnx=from_onnx, precision_of=joined.precision_of) if recipe.passes.fuse else None,
    ]
    lossy = [
        QuantizeTables(TablePlan(tables.precision, tables.tables, tables.ratio), tied, use)
        if tables
        else None,
        quantize,
    ]
    return [each for each in lossless if each], [each for each in lossy if each]


def weight_plan(recipe: Recipe) -> WeightPlan:
    if (asked := recipe.passes.quantize) is None:
        return WeightPlan("fp32")
    on_gpus = [name for name in recipe.targets if name in GPU_TARGETS]
    return WeightPlan(
        asked.precision,
        asked.activations,
        asked.block_size,
        asked.skip,
        asked.layers,
        asked.method,
        on_gpus,
        gpu_only=len(on_gpus) == len(recipe.targets),
        block_sizes=asked.block_sizes,
    )


def choose_paging(recipe: Recipe, decoder: DecoderRecord | None) -> PageKV | None:
    """The last pass, so that calibration and blame run a graph that has no state."""
    asked = recipe.passes.page_kv
    if decoder is None and asked is not None:
        raise RecipeError(
            "page_kv needs a causal language model, and this model is not one. Remove the key",
            key=("passes", "page_kv"),
        )
    if decoder is None or (asked is None and "page_kv" in recipe.passes.model_fields_set):
        return None
    pool = asked or PageKvSection()
    format = pool.dtype or ("fp16" if _narrows(recipe) else "fp32")
    return PageKV(format, pool.block_size, blocks=pool.blocks, memory=pool.memory, context=decoder.context)


def choose_less_work(
    recipe: Recipe, model: ir.Model, signature: Signature, names: Collection[str]
) -> list[Pass]:
    """Those of `LESS_WORK` in `names`. They follow all others, and each target takes some or none."""
    fewest = 0 if is_named(recipe, PADDING) or is_named(recipe, UNREAD) else FEWEST_WEIGHTS
    layers = map(linear.read, filter(linear.matches, model.graph))
    may_skip = any(node.op_type == "Attention" for node in model.graph) or fewest <= sum(
        layer.in_features * layer.columns for layer in layers
    )
    tokens = SkipTokens(padding=PADDING in names, unread=UNREAD in names, fewest_weights=fewest)
    passes = [
        ShareInputs(signature) if ShareInputs.name in names else None,
        tokens if may_skip and (tokens.padding or tokens.unread) else None,
    ]
    return [each for each in passes if each]


def is_named(recipe: Recipe, name: str) -> bool:
    """Whether the recipe itself turns the pass on."""
    return name in recipe.passes.model_fields_set and bool(getattr(recipe.passes, name))


def nothing_to_do(log: PassLog, cause: str | None = None) -> RecipeError:
    reasons = "".join(f"; {entry.where}: {entry.reason}" for entry in log.declined[:3])
    return RecipeError(
        f"the pass {log.name} changes nothing: {cause or NOTHING_TO_DO[log.name] + reasons}. Remove it from the recipe",
        key=("passes", log.name),
    )


def adapter_format(recipe: Recipe) -> StoreFormat:
    return (recipe.adapters and recipe.adapters.dtype) or ("fp16" if _narrows(recipe) else "fp32")


def is_lossy(recipe: Recipe) -> bool:
    return _narrows(recipe) or bool(
        recipe.adapters and recipe.adapters.lora and adapter_format(recipe) != "fp32"
    )


def _narrows(recipe: Recipe) -> bool:
    passes = recipe.passes
    narrow_cache = passes.page_kv is not None and passes.page_kv.dtype not in (None, "fp32")
    return bool(passes.quantize or passes.quantize_tables or narrow_cache)


@dataclass(frozen=True)
class Step:
    applied: Pass
    before: ir.Model
    after: ir.Model


@dataclass
class History:
    """The graph at every stage. Weights are shared and lazy, so keeping them all costs next to nothing."""

    exported: ir.Model
    recipe: Recipe
    scratch: Path
    steps: list[Step] = field(default_factory=list)

    @property
    def model(self) -> ir.Model:
        return self.steps[-1].after if self.steps else self.exported

    @property
    def last_lossless(self) -> ir.Model:
        """It takes no adapters and, for a decoder, has no pool."""
        return self._before(LATE_PASSES)

    @property
    def base(self) -> ir.Model:
        """`last_lossless`, once quantized."""
        return self._before((Adapt, PageKV))

    def _before(self, kinds: tuple[type[Pass], ...]) -> ir.Model:
        return next((step.before for step in self.steps if isinstance(step.applied, kinds)), self.model)

    def apply(self, each: Pass, progress: Progress) -> None:
        with progress.stage(f"Pass: {each.name}"):
            result = each(self.model)
        if not result.modified and each.name in self.recipe.passes.model_fields_set:
            raise nothing_to_do(each.log)
        if isinstance(each, LossyPass):
            total = sum(tensor_of(value).nbytes for value in files.pending(result.model))
            with progress.stage(f"Encode the {each.unit}s", total) as advance:
                files.spill(result.model, self.scratch / f"{each.name}.data", advance)
            for entry in each.log.declined:
                progress.note(f"{each.name} declined {entry.action} for {entry.where}: {entry.reason}")
        self.steps.append(Step(each, self.model, result.model))
