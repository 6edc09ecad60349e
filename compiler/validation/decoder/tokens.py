"""Compares logits token by token, and turns the few numbers kept of each token into measures."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tensorsmith.compiler.validation.decoder.passages import Passage, chunks, log_total, next_logits
from tensorsmith.compiler.validation.measures import Distances, Measure, difference, row_sums
from tensorsmith.signature import Array

# A table has a row for each token. Its first columns are `row_sums`.
ERROR, SUMS = 1, slice(0, 7)
TOKENS, KL, AGREED, PREDICTED, SOURCE_LOSS, LOSS = range(7, 13)
NOT_RUN = -1
"""As the error of a token whose other columns are estimated."""

FEWEST_WINDOWS = 4
STRETCH = 32
NO_MASS = 1e-12


def compare(passage: Passage, actual: Array, start: int = 0) -> Array:
    """The table of the tokens from `start` on. `actual` holds logits from the passage's first token."""
    expected, tables = passage.logits(), []
    with np.errstate(all="ignore"):
        for rows in chunks(start, len(actual), actual.shape[1]):
            a, whole, facts = (
                expected[rows].astype(np.float64),
                actual[rows].astype(np.float64),
                passage.facts[rows],
            )
            b, best, total = whole, a.argmax(axis=1), log_total(whole)
            if passage.columns is not None:
                b = np.take_along_axis(whole, passage.columns[rows], 1)
                best = passage.columns[rows][np.arange(len(a)), best]
            predicted = np.arange(rows.start, rows.stop) < len(passage.ids) - 1
            columns = [
                np.ones(len(a)),
                _divergence(a - facts["log_total"][:, None], b - total[:, None], a.shape < whole.shape),
                np.where(np.isnan(total + facts["log_total"]), np.nan, best == whole.argmax(axis=1)),
                predicted,
                np.where(predicted, facts["loss"], 0),
                np.where(predicted, total - next_logits(passage.ids, rows, whole), 0),
            ]
            tables.append(np.column_stack([row_sums(a, b), *columns]))
    return np.concatenate(tables)


def _divergence(source: Array, engine: Array, partial: bool) -> Array:
    """Of log-probabilities. Where they are `partial`, all other tokens count as one, which can only lower it."""
    chances = np.exp(source)
    terms: Array = np.einsum("ij,ij->i", chances, np.where(chances == 0, 0, source - engine))
    if partial:
        p, q = (np.maximum(1 - each.sum(axis=1), NO_MASS) for each in (chances, np.exp(engine)))
        terms += p * np.log(p / q)
    return np.maximum(terms, 0)


class TokenPair(Distances):
    """One path's tables, a table a window. Tokens of a window are correlated, so intervals resample whole windows,
    or stretches of them where windows are too few.
    """

    def __init__(self, tables: Sequence[Array]) -> None:
        if len(tables) < FEWEST_WINDOWS:
            tables = [table[at : at + STRETCH] for table in tables for at in range(0, len(table), STRETCH)]
        with np.errstate(all="ignore"):
            self._totals = np.stack([table.sum(axis=0) for table in tables])
        self._totals[:, ERROR] = [table[:, ERROR].max() for table in tables]
        self.rows = len(tables)
        errors = np.concatenate([table[:, ERROR] for table in tables])
        owners = np.repeat(np.arange(self.rows), [len(table) for table in tables])
        self._errors, self._owners = errors[errors != NOT_RUN], owners[errors != NOT_RUN]

    @property
    def _sums(self) -> Array:
        return self._totals[:, SUMS]

    @property
    def has_nan(self) -> bool:
        return bool(np.isnan(self._totals[:, AGREED]).any())

    @property
    def has_infinity(self) -> bool:
        return bool(np.isinf(self._errors).any())

    def median_error(self) -> Measure:
        """Over tokens, of the largest error in each."""

        def of(weights: Array) -> float:
            errors = np.repeat(self._errors, weights.astype(np.int64)[self._owners])
            return float(np.median(errors)) if len(errors) else np.nan

        return Measure(of, self.rows)

    def kl(self) -> Measure:
        return self._mean(KL, TOKENS, lambda mean: np.maximum(mean, 0))

    def top1_agreement(self) -> Measure:
        unanimous = bool((self._totals[:, AGREED] == self._totals[:, TOKENS]).all())
        return self._mean(AGREED, TOKENS, lambda mean: np.clip(mean, 0, 1), is_share=unanimous)

    def perplexities(self) -> dict[str, Measure]:
        source, engine = (self._mean(loss, PREDICTED, np.exp) for loss in (SOURCE_LOSS, LOSS))
        return {"source_perplexity": source, "perplexity": engine, "metric_drop": difference(engine, source)}

    def _mean(
        self, column: int, count: int, then: Callable[[float], float], is_share: bool = False
    ) -> Measure:
        totals, counts = self._totals[:, column], self._totals[:, count]
        return Measure(
            lambda weights: float(then(weights @ totals / (weights @ counts))), self.rows, is_share
        )


def extrapolate(prefilled: Sequence[Array], decoded: Sequence[tuple[int, int, Array]]) -> TokenPair:
    """What decode would give on all tokens, from each decoded stretch's window, first token and table.

    It is prefill's figure plus the difference between the paths on those stretches. Taken alone, so few tokens
    would miss a gate by chance.
    """
    tables = [table.copy() for table in prefilled]
    scale = sum(map(len, tables)) / sum(len(table) for _, _, table in decoded)
    for table in tables:
        table[:, ERROR] = NOT_RUN
    for window, start, table in decoded:
        rows = tables[window][start : start + len(table)]
        with np.errstate(all="ignore"):
            rows += scale * (table - rows)
        rows[:, ERROR] = table[:, ERROR]
    return TokenPair(tables)
