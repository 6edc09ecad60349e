"""The passes that trade accuracy, calibrated as a recipe asks. A compile and `auto`'s checks both get them here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from tensorsmith.compiler.calibration import calibrate
from tensorsmith.compiler.calibration.holding import hold_out
from tensorsmith.compiler.evidence import Calibration
from tensorsmith.compiler.recipe import Recipe
from tensorsmith.compiler.stages import choose_passes
from tensorsmith.passes.base import LossyPass
from tensorsmith.passes.place_tables import Use
from tensorsmith.passes.quantize import Quantize
from tensorsmith.progress import Progress
from tensorsmith.signature import Batch, Signature


@dataclass(frozen=True)
class Narrowing:
    model: ir.Model
    """The last lossless graph."""
    key: str
    """A hash of the source's weights."""
    use: Mapping[str, Use]
    calibration: Callable[[], Calibration] | None
    signature: Signature | None
    """Of the calibration batches. A decoder's steps have none."""
    scratch: Path

    def parts(self, data: Calibration, share: float) -> tuple[list[Batch], list[Batch]]:
        """What is learnt from, and what is held out."""
        return hold_out(data.batches, share, self.signature)

    def passes(self, recipe: Recipe, progress: Progress) -> tuple[list[LossyPass], list[str]]:
        """The passes, and notes on the calibration data if they learnt from it."""
        _, lossy = choose_passes(recipe, self.use)
        share = (recipe.passes.quantize and recipe.passes.quantize.hold_out) or 0.0
        for each in lossy:
            if isinstance(each, Quantize) and self.calibration and each.plan.reads_data:
                data = self.calibration()
                learnt, held = self.parts(data, share)
                calibrate(each, self.model, learnt, self.key, self.scratch, progress)
                less = f", less about {share:.0%} that was held out" if held else ""
                whole = ["The calibration data is too little to hold any out"] if share and not held else []
                return lossy, [f"Calibrated on {data.description}{less}", *data.notes, *whole]
        return lossy, []
