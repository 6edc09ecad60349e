"""Makes several graphs of one. It balances tables by their use in the access log, or else in the recipe's data."""

from __future__ import annotations

from collections.abc import Mapping

from tensorsmith.compiler.evidence import Evidence
from tensorsmith.compiler.stages import History
from tensorsmith.compiler.validation.batches import BatchExam
from tensorsmith.decoder import DecoderRecord
from tensorsmith.passes.place_tables.counting import count_use
from tensorsmith.passes.place_tables.use import Use
from tensorsmith.passes.split import Ask, Split, split
from tensorsmith.progress import Progress
from tensorsmith.signature import Batch


def split_model(
    history: History,
    evidence: Evidence,
    decoder: DecoderRecord | None,
    logged: Mapping[str, Use],
    progress: Progress,
) -> Split | None:
    if (asked := history.recipe.passes.split) is None:
        return None
    ask = Ask(**asked.model_dump(exclude_none=True))
    with progress.stage("Pass: split"):
        batches = _real_batches(evidence) if ask.tables > 1 and decoder is None and not logged else []
        use = count_use(history.base, batches) if batches else logged
        return split(history.model, ask, signature=evidence.judge.signature, decoder=decoder, use=use)


def _real_batches(evidence: Evidence) -> list[Batch]:
    if evidence.calibration:
        return evidence.calibration().batches
    if isinstance(exam := evidence.exam, BatchExam) and not exam.reference.synthetic:
        return [case.inputs for case in exam.reference.cases]
    return []
