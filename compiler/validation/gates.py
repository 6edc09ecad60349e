"""Which gates apply, and whether an engine's answers pass them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorsmith.adapters import CHOSEN
from tensorsmith.artifact.manifest import TargetRecord
from tensorsmith.compiler.recipe import GatesSection
from tensorsmith.compiler.report.records import gpu_records
from tensorsmith.compiler.validation.measures import Measure, OutputPair, difference
from tensorsmith.compiler.validation.reference import Case
from tensorsmith.errors import RecipeError
from tensorsmith.signature import Array, Batch, Signature, TensorSpec
from tensorsmith.units import format_figure

SCORE_GATES = ("max_kl", "min_top1_agreement", "max_metric_drop")
ACCURACY_GATES = ("max_abs_error", "min_cosine", *SCORE_GATES)
HALF_COSINE = 0.999
HALF_RELATIVE_ERROR = 0.1
LOSSY_COSINE = 0.99
LOSSY_RELATIVE_ERROR = 0.25
LOSSY_INTEGER_AGREEMENT = 0.95
LOSSLESS_INTEGER_AGREEMENT = 0.999
"""Not 1, since among many rows float noise decides some near tie in an argmax or a comparison."""


def lossless_tolerance(dtype: DTypeLike, peak: float) -> float:
    """What reordered float sums may change, for an output whose largest magnitude is `peak`."""
    return (1e-2 if np.dtype(dtype) == np.float16 else 1e-4) * peak + 1e-6


@dataclass(frozen=True)
class Verdict:
    gate: str
    output: str
    limit: float
    measure: Measure
    is_default: bool = False

    @property
    def passed(self) -> bool:
        """False for NaN, whichever way the limit points."""
        value = self.measure.value
        return value >= self.limit if self.gate.startswith("min_") else value <= self.limit

    def to_json(self) -> dict[str, Any]:
        fields = {"gate": self.gate, "output": self.output, "limit": self.limit, "default": self.is_default}
        return fields | figure(self.measure) | {"passed": self.passed}

    def describe(self) -> str:
        gate = f"the default gate {self.gate}" if self.is_default else self.gate
        value, limit = format_figure(self.measure.value), format_figure(self.limit)
        if value == limit:
            value, limit = repr(self.measure.value), repr(self.limit)
        return f"{gate} on {self.output!r} is {value}, and the limit is {limit}"


def figure(measure: Measure) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they are null."""
    value, low, high = (
        number if math.isfinite(number) else None for number in (measure.value, *measure.interval)
    )
    return {"value": value, "interval": [low, high]}


@dataclass(frozen=True)
class Judgement:
    verdicts: list[Verdict]
    figures: dict[str, dict[str, Measure]]
    """By output, then by name. It has more than the gates ask for."""
    faults: list[str]
    """Wrong shapes or types, and NaN: no limit excuses them."""

    @property
    def failures(self) -> list[str]:
        return self.faults + [verdict.describe() for verdict in self.verdicts if not verdict.passed]

    def to_json(self) -> dict[str, Any]:
        figures = {
            output: {name: figure(each) for name, each in measures.items()}
            for output, measures in self.figures.items()
        }
        return {"gates": [verdict.to_json() for verdict in self.verdicts], "figures": figures}

    def harm(self, ignoring: Sequence[str]) -> float:
        """One smooth number for comparing two engines."""
        errors = [each["relative_error"].value for name, each in self.figures.items() if name not in ignoring]
        return math.inf if self.faults or not all(map(math.isfinite, errors)) else max(errors, default=0.0)


@dataclass(frozen=True)
class Judge:
    gates: GatesSection
    signature: Signature
    lossy: bool
    routed: bool = False
    """Whether the last output is a router's choice. No pass rounds a router, so it must agree whatever the gates."""
    half: bool = False
    """Whether the target computes in float16. `lossy` is the recipe's, and so the same for every target."""

    def for_target(self, target: TargetRecord) -> Judge:
        return replace(self, half=any(each.compute == "fp16" for each in gpu_records(target)))

    @property
    def rounds(self) -> bool:
        return self.lossy or self.half

    @property
    def _outputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.outputs[:-1] if self.routed else self.signature.outputs

    def check_recipe(self, has_labels: bool, *, decoder: bool = False) -> None:
        names = [spec.name for spec in self._outputs]
        if self.gates.output is not None and self.gates.output not in names:
            problem = f"the model has no output {self.gates.output!r}. Its outputs are {', '.join(names)}"
            raise RecipeError(problem, key=("validate", "output"))
        if self.gates.metric and decoder != (self.gates.metric == "perplexity"):
            problem = (
                f"metric {self.gates.metric} needs classes and labels, and this model is a decoder. Use perplexity"
                if decoder
                else "metric perplexity is for decoders, and this model is none. Use accuracy or auc"
            )
            raise RecipeError(problem, key=("validate", "metric"))
        if self.gates.metric and not decoder and not has_labels:
            problem = (
                f"metric {self.gates.metric} needs labels. Give `data.validation` with a `label` for each row"
            )
            raise RecipeError(problem, key=("validate", "metric"))
        if self.gates.metric and len(self.scored()) > 1:
            problem = f"metric {self.gates.metric} reads one output. Set `validate.output` to one of {names}"
            raise RecipeError(problem, key=("validate", "metric"))

    def judge(self, cases: Sequence[Case], answers: Sequence[Batch]) -> Judgement:
        verdicts: list[Verdict] = []
        figures, faults = {}, []
        for spec in self._outputs:
            expected, actual = (
                [case.expected[spec.name] for case in cases],
                [each[spec.name] for each in answers],
            )
            if mismatch := next(filter(None, map(layout_mismatch, expected, actual)), None):
                faults.append(f"{spec.name!r} {mismatch}")
                continue
            if any(np.isnan(array).any() for array in (*actual, *expected)):
                whose = (
                    "the source model" if any(np.isnan(array).any() for array in expected) else "the engine"
                )
                faults.append(f"{whose} gives NaN in {spec.name!r}, and NaN never passes")
            elif any((np.isinf(a) != np.isinf(b)).any() for a, b in zip(actual, expected, strict=True)):
                faults.append(f"{spec.name!r} is infinite in only one of the engine and the source")
            pair = OutputPair(expected, actual, spec.batch_axis)
            figures[spec.name] = self._figures(spec.name, pair, cases)
            verdicts += self.verdicts(spec.name, figures[spec.name], self._defaults(pair))
        if self.routed:
            choices = OutputPair(
                [case.expected[CHOSEN] for case in cases], [each[CHOSEN] for each in answers], 0
            )
            verdicts.append(Verdict("min_top1_agreement", CHOSEN, 1.0, choices.top1_agreement(), True))
        return Judgement(verdicts, figures, faults)

    def verdicts(
        self, output: str, figures: dict[str, Measure], defaults: dict[str, float]
    ) -> Iterator[Verdict]:
        """By the recipe's gates or, where it names no accuracy gate, by `defaults`."""
        is_default = not self._named()
        for gate, limit in (defaults if is_default else self._named(output)).items():
            yield Verdict(gate, output, limit, figures[gate.partition("_")[2]], is_default)

    def ungated(self) -> list[str]:
        """The outputs that no gate reads: the recipe's gates have replaced the defaults, and read others."""
        if not self._named():
            return []
        return [spec.name for spec in self._outputs if not self._named(spec.name)]

    def _named(self, output: str | None = None) -> dict[str, float]:
        """The recipe's accuracy gates, or those among them that read `output`."""
        unread = () if output is None or output in self.scored() else SCORE_GATES
        limits = {gate: getattr(self.gates, gate) for gate in ACCURACY_GATES if gate not in unread}
        return {gate: limit for gate, limit in limits.items() if limit is not None}

    def scored(self) -> list[str]:
        """The outputs that are read as classes."""
        outputs = self._outputs
        named = [spec.name for spec in outputs if spec.name == (self.gates.output or "logits")]
        return (
            named or [s.name for s in outputs if np.dtype(s.dtype).kind == "f"] or [s.name for s in outputs]
        )

    def _figures(self, name: str, pair: OutputPair, cases: Sequence[Case]) -> dict[str, Measure]:
        gates, scored = self.gates, name in self.scored()
        figures = pair.distances()
        if scored and (gates.max_kl is not None or name == "logits"):
            figures["kl"] = pair.kl()
        if not pair.is_float or (scored and (gates.min_top1_agreement is not None or name == "logits")):
            figures["top1_agreement"] = pair.top1_agreement()
        if scored and gates.metric:
            labels = [case.labels for case in cases if case.labels is not None]
            source, engine = pair.auc(labels) if gates.metric == "auc" else pair.accuracy(labels)
            figures |= {
                f"source_{gates.metric}": source,
                gates.metric: engine,
                "metric_drop": difference(source, engine),
            }
        return figures

    def _defaults(self, pair: OutputPair) -> dict[str, float]:
        if not pair.is_float:
            return {
                "min_top1_agreement": LOSSY_INTEGER_AGREEMENT if self.rounds else LOSSLESS_INTEGER_AGREEMENT
            }
        if self.half and not self.lossy:
            return {"min_cosine": HALF_COSINE, "max_relative_error": HALF_RELATIVE_ERROR}
        if not self.lossy:
            return {"max_abs_error": lossless_tolerance(pair.expected[0].dtype, pair.peak)}
        return {"min_cosine": LOSSY_COSINE, "max_relative_error": LOSSY_RELATIVE_ERROR}


def layout_mismatch(expected: Array, actual: Array) -> str | None:
    if (expected.shape, expected.dtype) == (actual.shape, actual.dtype):
        return None
    return f"is {actual.dtype} {list(actual.shape)}, where the source gives {expected.dtype} {list(expected.shape)}"
