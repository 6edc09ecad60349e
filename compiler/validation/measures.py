"""How far an engine's outputs lie from the source's.

A measure is a function of one weight for each row. All ones give its value, and resampled rows give its
confidence interval.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensorsmith.errors import DataError
from tensorsmith.signature import Array

RESAMPLES = 200
TINY = 1e-300
SMALLEST_PROBABILITY = 1e-30
LARGEST_MASK_VALUE = -1e4


def masked_in_both(expected: Array, actual: Array) -> Array:
    """Where both hold the same infinity, or a mask's stand-in for it such as -1e9.

    That is agreement, and has no size: counted as a value, it would dwarf any error in the rest.
    """
    filled = expected == expected[np.isfinite(expected)].min(initial=0)
    is_mask = filled.sum() > 1 and expected[filled][0].item() <= LARGEST_MASK_VALUE
    masked: Array = (expected == actual) & (np.isinf(expected) | (filled & is_mask))
    return masked


@dataclass(frozen=True)
class Measure:
    of: Callable[[Array], float]
    rows: int
    is_share: bool = False

    @cached_property
    def value(self) -> float:
        with np.errstate(all="ignore"):
            return float(self.of(np.ones(self.rows)))

    @cached_property
    def interval(self) -> tuple[float, float]:
        """95%: Wilson's for a share, which a bootstrap would call certain at 100%, and a seeded bootstrap else."""
        if math.isnan(self.value) or not self.rows:
            return math.nan, math.nan
        if self.is_share:
            p, z2 = self.value, 1.96**2 / self.rows
            margin = math.sqrt(z2 * p * (1 - p) + z2 * z2 / 4)
            return max(0.0, (p + z2 / 2 - margin) / (1 + z2)), min(1.0, (p + z2 / 2 + margin) / (1 + z2))
        rng = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            draws = (
                np.bincount(rng.integers(0, self.rows, self.rows), minlength=self.rows)
                for _ in range(RESAMPLES)
            )
            values = [value for value in map(self.of, draws) if math.isfinite(value)] or [self.value]
            low, high = np.percentile(values, [2.5, 97.5]).tolist()
        return min(low, self.value), max(high, self.value)


def row_sums(expected: Array, actual: Array) -> Array:
    """For each row: its size, largest error, squared error, and the sums of a, a², b² and ab."""
    shape = (len(expected), math.prod(expected.shape[1:]))
    a, b = expected.reshape(shape).astype(np.float64), actual.reshape(shape).astype(np.float64)
    agreed = masked_in_both(a, b)
    a[agreed] = b[agreed] = 0
    with np.errstate(all="ignore"):
        error = np.abs(a - b)
        products = [np.einsum("ij,ij->i", x, y) for x, y in ((error, error), (a, a), (b, b), (a, b))]
        return np.stack([(~agreed).sum(1), error.max(1, initial=0), products[0], a.sum(1), *products[1:]], 1)


class Distances(abc.ABC):
    """The measures that need no more of an output than its `row_sums`."""

    rows: int

    @property
    @abc.abstractmethod
    def _sums(self) -> Array: ...

    def max_abs_error(self) -> Measure:
        return Measure(lambda weights: self._sums[weights > 0, 1].max(initial=0), self.rows)

    def cosine(self) -> Measure:
        def of(weights: Array) -> float:
            aa, bb, ab = weights @ self._sums[:, 4:]
            return 1.0 if aa == bb == 0 else float(np.clip(ab / (np.sqrt(aa) * np.sqrt(bb) + TINY), -1, 1))

        return Measure(of, self.rows)

    def relative_error(self) -> Measure:
        """RMS error over the source's standard deviation: unlike cosine, an offset common to all cannot hide it."""

        def of(weights: Array) -> float:
            count, _, squared_error, total, squares = weights @ self._sums[:, :5]
            # An output that hardly varies is judged against a hundredth of its size.
            spread = max(squares - total**2 / max(count, 1), 1e-4 * squares)
            return float(np.sqrt(max(squared_error, 0) / (spread + TINY)))

        return Measure(of, self.rows)

    def distances(self) -> dict[str, Measure]:
        return {
            "abs_error": self.max_abs_error(),
            "cosine": self.cosine(),
            "relative_error": self.relative_error(),
        }


class OutputPair(Distances):
    """One output's batches from the source and from an engine, which have equal shapes."""

    def __init__(self, expected: Sequence[Array], actual: Sequence[Array], batch_axis: int | None) -> None:
        def by_row(array: Array) -> Array:
            return (
                array[None]
                if batch_axis is None or batch_axis >= array.ndim
                else np.moveaxis(array, batch_axis, 0)
            )

        self.expected = [by_row(array) for array in expected]
        self.actual = [by_row(array) for array in actual]
        self.is_float = expected[0].dtype.kind == "f"
        self.rows = sum(map(len, self.expected))

    @cached_property
    def peak(self) -> float:
        values = (
            a[np.isfinite(a) & ~masked_in_both(a, b)] for a, b in zip(self.expected, self.actual, strict=True)
        )
        return max(float(np.abs(each.astype(np.float64)).max(initial=0)) for each in values)

    @cached_property
    def _sums(self) -> Array:
        return np.concatenate(list(map(row_sums, self.expected, self.actual)))

    def kl(self) -> Measure:
        def divergence(expected: Array, actual: Array) -> Array:
            p, q = self.log_probabilities(expected), self.log_probabilities(actual)
            terms: Array = np.where(p == -np.inf, 0, np.exp(p) * (p - q)).sum(axis=-1)
            return np.maximum(terms, 0)

        return self._mean(divergence)

    def top1_agreement(self) -> Measure:
        return self._mean(lambda a, b: _unless_nan(self._classes(a) == self._classes(b), a, b), is_share=True)

    def accuracy(self, labels: Sequence[Array]) -> tuple[Measure, Measure]:
        """The source's and the engine's."""

        def one(outputs: Sequence[Array]) -> Measure:
            hits = []
            for output, label in zip(outputs, labels, strict=True):
                classes = self._classes(output)
                count = max(2, self._scores(output).shape[-1]) if self.is_float else None
                hits.append(
                    _unless_nan(classes == _check_labels(label, classes.shape, count, "accuracy"), output)
                )
            return _mean_by_row(hits, is_share=True)

        return one(self.expected), one(self.actual)

    def auc(self, labels: Sequence[Array]) -> tuple[Measure, Measure]:
        """The source's and the engine's."""

        def one(outputs: Sequence[Array]) -> Measure:
            scores = [self._positive_score(output) for output in outputs]
            truth = [_check_labels(y, s.shape, 2, "auc") for y, s in zip(labels, scores, strict=True)]
            sizes = np.concatenate([np.full(len(s), math.prod(s.shape[1:])) for s in scores])
            flat, positive = (np.concatenate([a.ravel() for a in arrays]) for arrays in (scores, truth))
            if positive.min(initial=1) == positive.max(initial=0):
                raise DataError(
                    "metric auc needs labels of both 0 and 1, and the validation data has only one of them"
                )
            return Measure(_weighted_auc(flat, positive, np.repeat(np.arange(self.rows), sizes)), self.rows)

        return one(self.expected), one(self.actual)

    def _mean(self, function: Callable[[Array, Array], Array], is_share: bool = False) -> Measure:
        with np.errstate(all="ignore"):
            values = [
                function(a, b) if a.size else np.zeros((len(a), 0))
                for a, b in zip(self.expected, self.actual, strict=True)
            ]
        return _mean_by_row(values, is_share)

    @staticmethod
    def _scores(output: Array) -> Array:
        """[rows, ..., classes]. A single class is the score of a yes-or-no model."""
        return output[:, None] if output.ndim == 1 else output

    @cached_property
    def _are_probabilities(self) -> bool:
        """Whether the source has applied the softmax or sigmoid itself."""
        return all(
            ((scores >= 0) & (scores <= 1)).all()
            and (scores.shape[-1] == 1 or np.allclose(scores.sum(-1), 1, atol=1e-3))
            for scores in map(self._scores, self.expected)
        )

    def log_probabilities(self, output: Array) -> Array:
        scores = self._scores(output).astype(np.float64)
        if scores.shape[-1] == 1:
            scores = np.concatenate(
                [1 - scores if self._are_probabilities else np.zeros_like(scores), scores], -1
            )
        if self._are_probabilities:
            # float32 cannot tell a probability within 1e-7 of one from one.
            scores = np.log(
                np.maximum(
                    scores, 1e-7 if output.ndim == 1 or output.shape[-1] == 1 else SMALLEST_PROBABILITY
                )
            )
        scores = scores - scores.max(axis=-1, keepdims=True)
        normalised: Array = scores - np.log(np.exp(scores).sum(axis=-1, keepdims=True))
        return normalised

    def _classes(self, output: Array) -> Array:
        if not self.is_float:
            return output
        scores = self._scores(output)
        if scores.shape[-1] == 1:
            return (scores[..., 0] > (0.5 if self._are_probabilities else 0)).astype(np.int64)
        return np.asarray(scores.argmax(axis=-1))

    def _positive_score(self, output: Array) -> Array:
        scores = self._scores(output).astype(np.float64)
        if scores.shape[-1] > 2:
            raise DataError(
                f"metric auc needs one score or two classes, and the output has {scores.shape[-1]}. Use accuracy"
            )
        return scores[..., 0] if scores.shape[-1] == 1 else np.asarray(scores[..., 1] - scores[..., 0])


def difference(first: Measure, second: Measure) -> Measure:
    """Paired: both are taken on the same resampled rows."""
    return Measure(lambda weights: first.of(weights) - second.of(weights), first.rows)


def _mean_by_row(values: Sequence[Array], is_share: bool = False) -> Measure:
    totals = np.concatenate([v.sum(axis=tuple(range(1, v.ndim)), dtype=np.float64) for v in values])
    counts = np.concatenate([np.full(len(v), math.prod(v.shape[1:])) for v in values])
    if not counts.any():
        # Outputs without elements agree wholly, and diverge by nothing.
        return Measure(lambda weights: float(is_share), len(totals), is_share)
    return Measure(lambda weights: float(weights @ totals / (weights @ counts)), len(totals), is_share)


def _unless_nan(hits: Array, *outputs: Array) -> Array:
    """argmax would pass over a NaN without a word."""
    return hits * (math.nan if any(np.isnan(output).any() for output in outputs) else 1.0)


def _check_labels(labels: Array, shape: tuple[int, ...], classes: int | None, metric: str) -> Array:
    if labels.size != math.prod(shape):
        raise DataError(
            f"metric {metric} needs one label for each prediction, of shape {list(shape)}, and `label` has shape "
            f"{list(labels.shape)}"
        )
    values = labels.astype(np.float64).reshape(shape)
    wrong = values != np.floor(values)
    if classes is not None:
        wrong |= (values < 0) | (values >= classes)
    if wrong.any():
        valid = "whole numbers" if classes is None else f"classes from 0 to {classes - 1}"
        raise DataError(
            f"metric {metric} needs labels that are {valid}, and `label` holds {values[wrong][0]:g}"
        )
    return values


def _weighted_auc(scores: Array, positive: Array, row_of: Array) -> Callable[[Array], float]:
    """The chance that a positive outranks a negative, with a tie counting half."""
    if np.isnan(scores).any():
        return lambda weights: math.nan
    rank = np.unique(scores, return_inverse=True)[1]

    def of(weights: Array) -> float:
        each = weights[row_of]
        positives, negatives = np.bincount(rank, each * positive), np.bincount(rank, each * (1 - positive))
        return float(positives @ (np.cumsum(negatives) - negatives / 2) / (positives.sum() * negatives.sum()))

    return of
