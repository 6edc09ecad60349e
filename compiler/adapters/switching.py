"""What `mode: switch` adds to a compile: its passes, the packed adapters, and the router."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from tensorsmith.adapters import BASE, CHOSEN, AdapterRecord, StoreFormat
from tensorsmith.compiler.adapters.files import AdapterFiles, find_adapters
from tensorsmith.compiler.export import open_router, unpickle_adapter
from tensorsmith.compiler.export.lora.onnx_weights import read_for_onnx
from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.recipe import AdaptersSection, RecipeFile
from tensorsmith.compiler.stages import History, adapter_format
from tensorsmith.dialect.route import Policy
from tensorsmith.errors import RecipeError
from tensorsmith.passes.adapt import Adapt
from tensorsmith.passes.base import Pass
from tensorsmith.passes.route import Route
from tensorsmith.progress import Progress
from tensorsmith.runtime.adapters import FINGERPRINTS, read_adapter
from tensorsmith.runtime.adapters.config import read_config
from tensorsmith.runtime.adapters.originals import Originals
from tensorsmith.runtime.adapters.reading import PICKLED
from tensorsmith.signature import Signature

FOLDER = "adapters"


@dataclass(frozen=True)
class Switching:
    section: AdaptersSection
    adapters: Sequence[AdapterFiles]
    signature: Signature
    """The model's own, without the router's output."""
    batch_axis: str | None
    from_onnx: bool
    exported: ir.Model
    originals: Originals
    record: AdapterRecord
    notes: list[str] = field(default_factory=list)
    router: Source | None = None
    route: Route | None = None

    def adapt(self, format: StoreFormat) -> Adapt:
        return Adapt(
            layers=self.section.layers,
            max_rank=self.section.max_rank,
            format=format,
            batch_axis=self.batch_axis,
            from_onnx=self.from_onnx,
            exported=self.exported,
        )

    def passes(self) -> list[Pass]:
        return [self.adapt(self.record.format), *([self.route] if self.route else [])]

    def hashes(self) -> list[dict[str, str]]:
        return [each.hashes for each in self.adapters] + ([self.router.hashes] if self.router else [])

    def provenance(self) -> dict[str, object]:
        """For the manifest's `source`."""
        hashes = [sorted(each.values()) for each in self.hashes()]
        return {"adapter_hashes": hashes, FINGERPRINTS: self.originals}


def find_switched(file: RecipeFile) -> list[AdapterFiles]:
    """Refuses what an adapter's config alone rules out, before the model is even loaded."""
    adapters = find_adapters(file) if file.recipe.adapters_in("switch") else []
    for each in adapters:
        with each.at_fault():
            read_config(each.config)
    return adapters


def prepare_switching(
    file: RecipeFile,
    adapters: Sequence[AdapterFiles],
    source: Source,
    signature: Signature,
    history: History,
    artifact: Path,
    opened: ExitStack,
    progress: Progress,
) -> Switching | None:
    """Packs the adapters into `artifact` now, so that a bad one is refused before the slow stages.

    The router stays open as long as `opened`.
    """
    recipe = file.recipe
    if (section := recipe.adapters_in("switch")) is None:
        return None
    hub_id = recipe.model.hf if recipe.model.hf and not file.resolve(recipe.model.hf).is_dir() else None
    # A name is the user's text, so files go by number.
    files = {each.name: f"{FOLDER}/{number}.safetensors" for number, each in enumerate(adapters)}
    record = AdapterRecord(
        [], section.max_rank, section.resident, adapter_format(recipe), files, bool(section.router), hub_id
    )
    batch_axis = "tokens" if source.decoder else signature.batch_name()
    adapters = [
        unpickle_adapter(each, history.scratch) if each.weights.name == PICKLED else each for each in adapters
    ]
    from_onnx, originals = recipe.model.onnx is not None, source.fingerprints()
    switching = Switching(
        section, adapters, signature, batch_axis, from_onnx, history.exported, originals, record
    )
    # Quantizing will not change the sites.
    survey = switching.adapt(record.format)
    survey(history.model)
    record = replace(record, sites=survey.sites, closed=survey.closed)

    notes: list[str] = []
    for each in adapters:
        with each.at_fault():
            packed = (
                read_for_onnx(each.folder, record)
                if from_onnx
                else read_adapter(each.folder, record, originals)
            )
        (artifact / FOLDER).mkdir(exist_ok=True)
        packed.save(artifact / files[each.name])
        notes += each.notes(packed.notes)
    switching = replace(switching, record=record, notes=notes)
    return _with_router(switching, file, opened, progress) if section.router else switching


def routing_policy(section: AdaptersSection) -> Policy:
    if (router := section.router) is None:
        raise ValueError("the recipe has no router")
    fallback = BASE if router.fallback is None else list(section.lora).index(router.fallback)
    return Policy(len(section.lora), router.temperature, router.top_k, fallback)


def _with_router(switching: Switching, file: RecipeFile, opened: ExitStack, progress: Progress) -> Switching:
    signature, key = switching.signature, ("adapters", "router")
    if any(spec.name == CHOSEN for spec in (*signature.inputs, *signature.outputs)):
        raise RecipeError(
            f"a router adds the output {CHOSEN!r}, and the model already uses that name. Rename the model's",
            key=key,
        )
    if not signature.independent_rows and signature.batch_name():
        raise RecipeError(
            "a router chooses for each row, and this model's answer for a row depends on the other rows, or an "
            "output of it has no rows. Remove the router, or keep the rows apart",
            key=key,
        )
    router = open_router(file, signature, progress)
    opened.callback(router.close)
    graph, policy = router.export(), routing_policy(switching.section)
    return replace(
        switching,
        signature=router.narrow(signature, graph),
        notes=switching.notes + router.notes,
        router=router,
        route=Route(
            graph, policy.heads, temperature=policy.temperature, top_k=policy.top_k, fallback=policy.fallback
        ),
    )
