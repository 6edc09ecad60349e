"""An artifact's records as tables of plain text."""

from __future__ import annotations

from tensorsmith.adapters import CHOSEN
from tensorsmith.artifact.manifest import Manifest
from tensorsmith.compiler.report.records import (
    NOT_EXECUTED,
    ON_CPU,
    REASON,
    Record,
    executed,
    gpu_records,
    measured,
    runs,
)
from tensorsmith.decoder import DECODED, LOGITS, DecoderRecord
from tensorsmith.text_table import Table
from tensorsmith.units import format_bytes, format_figure, format_ms

UNSTEADY = 20
"""A p99 this many times the p50 means that other work took the CPUs."""

SUMMARY_ADAPTERS = 12
GATE_HEADER = ("Gate", "Output", "Limit", "Measured", "95% interval", "Result")
FIGURE_TITLES = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "perplexity": "Perplexity",
    "top1_agreement": "Top-1 agreement",
    "kl": "KL divergence",
    "cosine": "Cosine",
    "abs_error": "Largest error",
}


def summary(manifest: Manifest, validation: Record) -> Table:
    """Size, accuracy and latency, before and after, as the compile measured them beside the source."""
    records, _ = _first_and_later(validation)
    before, source_latency = manifest.source["weight_bytes"], validation.get("source_latency")
    sizes = [manifest.target_bytes(name) for name in records]
    rows = [
        [
            "Size",
            format_bytes(before),
            *(format_bytes(n) + _ratio(before, n, "smaller", "larger") for n in sizes),
        ]
    ]
    rows += _build_rows(manifest, records)
    outputs = [spec.name for spec in manifest.signature.outputs]
    if manifest.adapters and manifest.adapters.routed:
        outputs.remove(CHOSEN)
    paths = {LOGITS: "prefill", DECODED: "decode"} if manifest.decoder else {}
    for output in paths or outputs:
        figures = [measured(record)["figures"].get(output, {}) for record in records.values()]
        for name, title in FIGURE_TITLES.items():
            if any(name in each for each in figures):
                source = next(
                    (_value(each[f"source_{name}"]) for each in figures if f"source_{name}" in each), ""
                )
                label = f"{title} ({paths.get(output, output)})" if paths or len(outputs) > 1 else title
                cells = (
                    _value(each[name]) + _where(record) if name in each else ""
                    for each, record in zip(figures, records.values(), strict=True)
                )
                rows.append([label, source, *cells])
    for key in ("p50_ms", "p99_ms"):
        row = [
            f"{'First token' if manifest.decoder else 'Latency'} {key[:3]}",
            format_ms(source_latency[key]) if source_latency else "",
        ]
        for latency in (record["latency"] for record in records.values()):
            gain = (
                _ratio(source_latency[key], latency[key], "faster", "slower")
                if source_latency and latency
                else ""
            )
            row.append(format_ms(latency[key]) + gain if latency else "")
        rows.append(row)
    if manifest.decoder:
        rows += _decoder_rows(manifest.decoder, records)
    rows += _adapter_rows(records)
    rows.append(["Validation", "", *(record["status"] for record in validation["targets"].values())])
    return Table(manifest.name, ["", f"Source ({manifest.source['framework']})", *records], rows)


def _where(record: Record) -> str:
    return "" if executed(record) else " (on CPU)"


def _build_rows(manifest: Manifest, records: Record) -> list[list[str]]:
    """Only those in which some target differs from a plain one for the CPU."""
    targets = [manifest.targets[name] for name in records]
    gpus = list(map(gpu_records, targets))
    computes = [each[0].compute if each else "fp32" for each in gpus]
    built = [", ".join(dict.fromkeys(plan.gpu for gpu in each for plan in gpu.plans)) for each in gpus]
    splits = [
        f"{len(split.ranks)} ranks ({', '.join([*split.kinds, *['pipeline'] * (split.stages > 1)])})"
        if split
        else ""
        for split in (target.split for target in targets)
    ]
    rows = [["Plans for", "", *built], ["Split", "", *splits]]
    return [["Compute", "", *computes]] * any(gpus) + [row for row in rows if any(row[1:])]


def _decoder_rows(decoder: DecoderRecord, records: Record) -> list[list[str]]:
    timings = [record.get("generation") for record in records.values()]
    rows = [
        [
            path.title(),
            "",
            *(f"{each[f'{path}_tokens_per_second']:,.0f} tokens/s" if each else "" for each in timings),
        ]
        for path in ("prefill", "decode")
    ]
    cache = "none"
    if pool := decoder.pool:
        tokens, size = pool.blocks * pool.block_size, format_bytes(pool.blocks * pool.block_bytes)
        cache = f"{tokens:,} tokens in {pool.format} ({size})"
    context = f"{decoder.context:,} tokens"
    return [*rows, ["Context", "", *[context] * len(records)], ["KV pool", "", *[cache] * len(records)]]


def gates(validation: Record) -> list[Table]:
    first, later = _first_and_later(validation)
    found = []
    for when, records in (("", runs(first)), (", when validated again", later)):
        found += [_gates(f"Gates{when}", records)] if records else []
        if any("adapters" in record for record in records.values()):
            found.append(_adapter_gates(f"Adapters{when}", records))
    return found


def _first_and_later(validation: Record) -> tuple[Record, Record]:
    """By target: the compile's records, and those that `validate` has put in their place."""
    first = validation.get("at_compile", validation["targets"])
    return first, {name: each for name, each in validation["targets"].items() if each != first[name]}


def _gates(title: str, records: Record) -> Table:
    rows = [[target, *_gate_cells(gate)] for target, record in records.items() for gate in record["gates"]]
    return Table(title, ["Target", *GATE_HEADER], rows)


def _adapter_gates(title: str, records: Record) -> Table:
    rows = []
    for target, record in records.items():
        parts = [("(base)", record["base"])] if "base" in record else []
        for name, part in (*parts, *record.get("adapters", {}).items()):
            rows += [[target, name, *_gate_cells(gate)] for gate in part["gates"]]
        if mixed := record.get("mixed_batch"):
            rows.append([target, "(mixed batch)", "each row as alone", "", "", "", "", mixed["status"]])
    return Table(title, ["Target", "Adapter", *GATE_HEADER], rows)


def _gate_cells(gate: Record) -> list[str]:
    if gate["passed"] is None:
        return [gate["gate"], gate["output"] or "", _number(gate["limit"]), "", "", "not judged"]
    return [
        gate["gate"] + (" (default)" if gate["default"] else ""),
        gate["output"] or "",
        _number(gate["limit"]),
        _value(gate),
        " to ".join(map(_number, gate["interval"])),
        "passed" if gate["passed"] else "failed",
    ]


def _adapter_rows(records: Record) -> list[list[str]]:
    """Each adapter's result, with the figure of its first gate."""
    places = list(map(_where, records.values()))
    records = {name: measured(record) for name, record in records.items()}
    names = list(dict.fromkeys(name for record in records.values() for name in record.get("adapters", {})))
    rows = []
    for name in names[:SUMMARY_ADAPTERS]:
        parts = [record.get("adapters", {}).get(name) for record in records.values()]
        share = next((part["routed_share"] for part in parts if part and "routed_share" in part), None)
        cells = [
            "".join(
                [part["status"], *(f" ({gate['gate'][4:]} {_value(gate)})" for gate in part["gates"][:1])]
            )
            + place
            if part
            else ""
            for part, place in zip(parts, places, strict=True)
        ]
        rows.append([f"Adapter {name}", "" if share is None else f"{share:.1%} of rows", *cells])
    if others := names[SUMMARY_ADAPTERS:]:
        results = [
            [record.get("adapters", {}).get(name, {}).get("status") for name in others]
            for record in records.values()
        ]
        rows.append(
            [f"{len(others):,} more adapters", "", *(f"{each.count('passed'):,} passed" for each in results)]
        )
    return rows


def tensors(manifest: Manifest) -> Table:
    signature = manifest.signature
    rows = []
    for role, specs in (("input", signature.inputs), ("output", signature.outputs)):
        for spec in specs:
            facts = [f"ids {spec.id_range[0]} to {spec.id_range[1]}"] if spec.id_range else []
            facts += [f"cut into bags by {spec.offsets}"] if spec.offsets else []
            rows.append([role, spec.name, spec.describe(), ", ".join(facts)])
    for name, axis in signature.axes.items():
        facts = [f"at least {axis.lowest}"] if axis.lowest else []
        facts += [] if axis.highest is None else [f"at most {axis.highest}"]
        rows.append(["axis", name, f"min {axis.min}, opt {axis.opt}, max {axis.max}", ", ".join(facts)])
    return Table("Inputs and outputs", ["", "Name", "Type and shape", "Values"], rows)


def passes(manifest: Manifest) -> Table:
    rows = [
        [
            log["name"],
            ", ".join(f"{what}: {count}" for what, count in log["applied"].items()) or "nothing to do",
        ]
        for log in manifest.passes
    ]
    return Table("Passes", ["Pass", "Applied"], rows)


def declined(manifest: Manifest) -> Table:
    rows = [
        [log["name"], e["action"], e["where"], e["reason"]]
        for log in manifest.passes
        for e in log["declined"]
    ]
    return Table("Declined", ["Pass", "Rewrite", "Where", "Why"], rows)


def latencies(manifest: Manifest, validation: Record) -> Record:
    """By label, as the compile measured them side by side. A target that it could not run has a later one."""
    first, later = _first_and_later(validation)
    found = {manifest.source["framework"]: validation.get("source_latency")}
    for name, record in first.items():
        found[name] = record["latency"] or later.get(name, record)["latency"]
    return {label: latency for label, latency in found.items() if latency}


def percentiles(latencies: Record) -> Table:
    rows = [
        [label, *(format_ms(latency[f"p{rank}_ms"]) for rank in (50, 95, 99)), f"{latency['runs']:,}"]
        for label, latency in latencies.items()
    ]
    return Table("Latency", ["", "p50", "p95", "p99", "Runs"], rows)


def remarks(manifest: Manifest, validation: Record) -> list[str]:
    """What the figures rest on, and all that was noted on the way."""
    lines = []
    first, later = _first_and_later(validation)
    for name, record in first.items():
        if not executed(record) and name not in later:
            lines.append(_why_not_executed(name, record))
        if "data" not in record:
            continue
        data, machine, latency = record["data"], record["machine"], record["latency"]
        lines += [f"Validated on {data['description']}", *data["notes"]]
        if decoded := data.get("decoded_tokens"):
            lines.append(
                f"Decode ran on {decoded:,} of the {data['tokens']:,} tokens. Its means are those of prefill, plus "
                "the difference between the two on those tokens"
            )
        if latency:
            threads = f"{machine['threads']} thread{'s' * (machine['threads'] > 1)}"
            where = _device(machine) if "gpu" in machine else f"{machine['cpu']}, {threads}"
            timed = f"Latency is for a batch of {latency['rows']:,}"
            if timing := record.get("generation"):
                timed += f", with prompts of {timing['prompt_tokens']:,} tokens and {timing['new_tokens']:,} new ones"
            lines.append(f"{timed}, on {where}")
            if latency["p99_ms"] > UNSTEADY * latency["p50_ms"]:
                lines.append("The timings vary widely, as on a busy machine, so do not rely on their ratios")
    for name, record in later.items():
        lines.append(
            f"{name} {record['status']} when validated again on {record['data']['description']} "
            f"({_device(record['machine'])}, {record['date']})"
        )
    for name in first:
        lines += [f"{name}: {note}" for gpu in gpu_records(manifest.targets[name]) for note in gpu.notes]
    lines += manifest.notes + [note for log in manifest.passes for note in log["notes"]]
    return list(dict.fromkeys(lines))


def _why_not_executed(name: str, record: Record) -> str:
    line = f"{name} was {NOT_EXECUTED}: {record[REASON].rstrip('.')}."
    if ON_CPU in record:
        line += f" Its graph was run on the CPU, in its own precisions, and {record[ON_CPU]['status']}."
    return f"{line} `tensorsmith validate` on a machine with its GPU runs the engine and records the result"


def _device(machine: Record) -> str:
    return (
        f"{machine['gpu']}, {machine.get('gpu_architecture', 'a GPU')}"
        if "gpu" in machine
        else str(machine["cpu"])
    )


def _value(figure: Record) -> str:
    return _number(figure["value"])


def _number(value: float | None) -> str:
    return "NaN" if value is None else format_figure(value)


def _ratio(before: float, after: float, better: str, worse: str) -> str:
    if min(before, after) <= 0 or 0.95 < before / after < 1.05:
        return ""
    return f" ({before / after:.1f}x {better})" if before > after else f" ({after / before:.1f}x {worse})"
