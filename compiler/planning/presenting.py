"""A plan as JSON, and as lines and tables."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from tensorsmith.compiler.planning.cluster import Cluster
from tensorsmith.compiler.planning.load import Load
from tensorsmith.compiler.planning.parts import Attention
from tensorsmith.compiler.planning.planner import Option, Planner, Rank
from tensorsmith.compiler.planning.search import Answer
from tensorsmith.compiler.planning.storage import FLOAT_BYTES, Storage
from tensorsmith.text_table import Table
from tensorsmith.units import format_bytes, format_ms

ESTIMATES = "Weights and the KV pool are counted. Other memory, traffic and times are estimates, and were not measured."
MEMORY = ["Weights", "KV pool", "Other (est.)", "Total"]


@dataclass(frozen=True)
class Presentation:
    planner: Planner
    cluster: Cluster
    load: Load
    answer: Answer
    top: int

    def to_json(self) -> dict[str, Any]:
        model, answer = self.planner.model, self.answer
        return {
            "model": {
                "name": model.name,
                "family": model.family,
                "decoder": model.decoder,
                "layers": model.layers,
                "parameters": self._parameters(),
                "weight_bytes": self.planner.weight_bytes,
                "cannot_compile": model.refusal or None,
                "counted_exactly": not model.doubt,
            },
            "cluster": asdict(self.cluster),
            "precision": asdict(self.planner.storage),
            "load": asdict(self.load),
            "passes": self._passes(),
            "fitting": len(answer.options),
            "splits": [_as_json(each) for each in answer.options[: self.top]],
            "nearest": answer.nearest and _as_json(answer.nearest),
            "remedies": [{"flags": each.flags, "recipe": each.option.line} for each in answer.remedies],
            "notes": [*self._warnings(), *self._notes()],
        }

    def pieces(self) -> Iterator[str | Table]:
        yield from self._setting()
        yield from self._warnings()
        yield ""
        if nearest := self.answer.nearest:
            yield from self._shortfall(nearest)
        else:
            best = self.answer.options[0]
            yield self._options()
            yield _ranks(best)
            if passes := [*self._passes(), *([best.line] if best.counts else [])]:
                yield from ["In the recipe:", "passes:", *(f"  {line}" for line in passes), ""]
        yield from self._notes()

    def _parameters(self) -> int:
        return Planner(self.planner.model, Storage()).weight_bytes // FLOAT_BYTES

    def _passes(self) -> list[str]:
        storage, lines = self.planner.storage, []
        if storage.weights != "fp32":
            blocks = f", block_size: {storage.block_size}" if storage.block_size else ""
            lines.append(f"quantize: {{weights: {storage.weights}{blocks}}}")
        if self.planner.model.decoder:
            lines.append(f"page_kv: {{dtype: {storage.cache}, blocks: {self.load.blocks}}}")
        return lines

    def _setting(self) -> Iterator[str]:
        model, cluster, load = self.planner.model, self.cluster, self.load
        yield (
            f"Model: {model.name} ({model.family}), {model.layers} layers, {self._parameters():,} parameters, "
            f"{format_bytes(self.planner.weight_bytes)} in {self.planner.storage.weights}"
        )
        prompt = f", {load.prompt:,} of them the prompt" if model.decoder else ""
        yield f"Load: batch {load.batch:,}, {load.context:,} tokens a sequence{prompt}"
        node = "GPU" if cluster.on_gpus else "node"
        figures = {
            "hosts": f"{cluster.hosts} host{'s' * (cluster.hosts > 1)}",
            "nodes": f"{cluster.nodes} {node}{'s' * (cluster.nodes > 1)}",
            "memory": format_bytes(cluster.memory),
            "flops": f"{cluster.flops / 1e12:g} TFLOPS",
        }
        for key, value in asdict(cluster).items():
            if key.endswith(("bandwidth", "latency")):
                figures[key] = f"{value / 1e9:g} GB/s" if key.endswith("bandwidth") else f"{value * 1e6:g} us"
        marked = {key: text + "*" * (key in cluster.assumed) for key, text in figures.items()}
        yield "Cluster: {hosts} of {nodes}, each with {memory}, {memory_bandwidth} and {flops}".format(
            **marked
        )
        yield (
            "Links: {link_bandwidth} and {link_latency} in a host, "
            "{network_bandwidth} and {network_latency} between hosts"
        ).format(**marked)
        if cluster.assumed:
            yield "* Not given, so assumed" + ("" if cluster.on_gpus else " or taken from this machine")

    def _warnings(self) -> Iterator[str]:
        model = self.planner.model
        if model.refusal:
            yield f"tensorsmith cannot compile this model: {model.refusal}."
        if model.doubt:
            yield f"Its memory is only an estimate, and it may not compile: {model.doubt}."

    def _notes(self) -> Iterator[str]:
        model = self.planner.model
        if any(isinstance(part, Attention) and part.pair_inputs != model.width for part in model.parts):
            yield "The KV pool holds each head's keys and values, and not latent attention's smaller vector."
        if self.cluster.on_gpus:
            yield "Memory is counted as the cpu target stores it, so on GPUs it is an estimate too."
        yield ESTIMATES

    def _options(self) -> Table:
        decoder, options = self.planner.model.decoder, self.answer.options
        times = ["Prefill (est.)", "Decode (est.)"] if decoder else ["A batch (est.)"]
        rows = []
        for option in options[: self.top]:
            estimate = option.estimate
            traffic = format_bytes(estimate.traffic_bytes)
            if estimate.network_bytes:
                traffic += f", {format_bytes(estimate.network_bytes)} between hosts"
            seconds = [
                each for each in (estimate.prefill_seconds, estimate.decode_seconds) if each is not None
            ]
            rows.append(
                [option.line, str(len(option.ranks)), *_memory(option.fullest), traffic]
                + [format_ms(1000 * each) for each in seconds]
            )
        title = f"Splits that fit, best first ({len(rows)} of {len(options)}), with the fullest rank's memory"
        return Table(title, ["Recipe", "Ranks", *MEMORY, "Traffic a token (est.)", *times], rows)

    def _shortfall(self, nearest: Option) -> Iterator[str | Table]:
        yield (
            f"Nothing fits. With {nearest.line}, which comes nearest, the fullest rank needs "
            f"{format_bytes(nearest.fullest.total_bytes)} and has {format_bytes(nearest.room)}: "
            f"{format_bytes(nearest.missing_bytes)} is missing."
        )
        yield ""
        yield _ranks(nearest)
        rows = [[each.flags, each.option.line] for each in self.answer.remedies]
        yield Table("Any one of these would fit", ["Change", "For example with"], rows)


def _memory(rank: Rank) -> list[str]:
    return list(map(format_bytes, (rank.weight_bytes, rank.pool_bytes, rank.other_bytes, rank.total_bytes)))


def _ranks(option: Option) -> Table:
    rows = []
    for cells, run in groupby(range(len(option.ranks)), lambda number: _memory(option.ranks[number])):
        first, *others = run
        rows.append([f"{first}-{others[-1]}" if others else str(first), *cells])
    return Table(f"Each rank with {option.line}", ["Rank", *MEMORY], rows)


def _as_json(option: Option) -> dict[str, Any]:
    return {
        "split": option.counts,
        "recipe": option.line,
        "ranks": [asdict(rank) | {"total_bytes": rank.total_bytes} for rank in option.ranks],
        "missing_bytes": option.missing_bytes,
        "estimates": asdict(option.estimate),
    }
