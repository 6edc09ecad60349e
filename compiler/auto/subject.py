"""What the search is given. It holds no validation data, so the search cannot see any."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from tensorsmith.compiler.evidence import Evidence
from tensorsmith.compiler.narrowing import Narrowing
from tensorsmith.compiler.recipe import RecipeFile
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.decoder import DecoderRecord


@dataclass(frozen=True)
class Subject:
    file: RecipeFile
    """The recipe that asks for auto, with its data filled in."""
    narrowing: Narrowing
    decoder: DecoderRecord | None
    judge: Judge
    """Of the model without adapters or a router, which is what the search measures."""
    judged: int
    """How many rows, or for a decoder tokens, validation will judge. Fewer need a wider margin."""
    data_hashes: list[dict[str, str]]

    @classmethod
    def of(
        cls, file: RecipeFile, narrowing: Narrowing, decoder: DecoderRecord | None, evidence: Evidence
    ) -> Subject:
        judge = evidence.adapters.judge(evidence.judge) if evidence.adapters else evidence.judge
        data = evidence.exam.data()
        return cls(
            file, narrowing, decoder, judge, max(1, data.get("tokens", data["rows"])), evidence.data_hashes
        )

    @property
    def model(self) -> ir.Model:
        return self.narrowing.model

    @property
    def scratch(self) -> Path:
        return self.narrowing.scratch

    @property
    def from_onnx(self) -> bool:
        return self.file.recipe.model.onnx is not None
