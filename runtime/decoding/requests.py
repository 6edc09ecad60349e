"""What a caller asks of the model: to continue a prompt, or to give the logits of tokens that it already has.

The thread that changes a request can be interrupted anywhere. So the only changes of `accept` that count are to
`tokens` or to `wanted`, and `recover` derives the rest from them again.
"""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

from tensorsmith.errors import RunError
from tensorsmith.runtime.adapters.slots import Adapter
from tensorsmith.runtime.decoding.lookup import Lookup
from tensorsmith.runtime.decoding.options import Settings
from tensorsmith.runtime.decoding.results import Completion, FinishReason
from tensorsmith.runtime.decoding.sampling import log_probabilities, sample
from tensorsmith.runtime.decoding.sequence import TokenSequence
from tensorsmith.runtime.decoding.transcript import Transcript
from tensorsmith.signature import Array


class Request(TokenSequence, ABC):
    def __init__(
        self,
        tokens: list[int],
        wanted: int,
        namespace: Hashable | None,
        prompt_tokens: int,
        adapter: Adapter | None,
    ) -> None:
        super().__init__(tokens, wanted, namespace, adapter)
        self.prompt_tokens = prompt_tokens
        self.process = os.getpid()
        self.outcome: FinishReason | Exception | None = None
        """Set once, after its blocks are back."""

    @abstractmethod
    def accept(self, logits: Array, draft: Sequence[int], now: float) -> FinishReason | None:
        """Takes the rows from position `wanted` on, `draft`'s among them. Returns why it ends, if it does."""

    @abstractmethod
    def recover(self) -> FinishReason | None:
        """Makes it consistent, however far an `accept` got. Returns why it has ended, if it has."""

    def finish_reason(self) -> FinishReason | None:
        """Raises what it failed with."""
        if isinstance(self.outcome, Exception):
            # A new error, since other threads may be raising for the same cause.
            raise RunError(str(self.outcome) or "out of memory") from self.outcome
        return self.outcome

    def _not_finite(self, position: int) -> RunError:
        return RunError(
            f"the model's logits at position {position} are not finite, so a value overflowed or a weight is NaN. "
            "Check the source model on this input, or compile with wider types in `quantize` and `page_kv`"
        )


class Generation(Request):
    def __init__(
        self, prompt: list[int], new_tokens: int, seed: int, settings: Settings, adapter: Adapter | None
    ) -> None:
        super().__init__(prompt, len(prompt) - 1, settings.namespace, len(prompt), adapter)
        self._end = len(prompt) + new_tokens
        self._seed = seed
        self._settings = settings
        self._seconds: list[float] = []
        self._scores: list[tuple[float, dict[int, float]]] = []
        self._watch: Transcript | None = None

    def accept(self, logits: Array, draft: Sequence[int], now: float) -> FinishReason | None:
        """Each token is chosen as it is without a draft. A guess only decides whether the next row is of use."""
        outcome = self._choose(logits[0], now)
        for row, guess in enumerate(draft, 1):
            if outcome or self.tokens[-1] != guess:
                break
            outcome = self._choose(logits[row], now)
        return outcome

    def _choose(self, row: Array, now: float) -> FinishReason | None:
        settings, tokens = self._settings, self.tokens
        # A NaN counts as the largest, so this one pass also finds a row that cannot be used.
        token = int(row.argmax())
        if not math.isfinite(peak := row.item(token)):
            raise self._not_finite(self.wanted)
        place = len(tokens) - self.prompt_tokens
        if settings.sampling.temperature:
            token = sample(row, peak, settings.sampling, self._seed, place)
        if token in settings.stop_tokens:
            return "stop"
        if settings.logprobs is not None:
            self._scores[place:] = [log_probabilities(row, peak, token, settings.logprobs)]
        self._seconds[place:] = [now - settings.started]
        tokens.append(token)
        self.wanted += 1
        if self._watch:
            self._watch.push(token)
        return self._reached()

    def recover(self) -> FinishReason | None:
        self.wanted = len(self.tokens) - 1
        self.lookup = Lookup(self.tokens, self._end) if self._settings.prompt_lookup else None
        if self._settings.stop:
            self._watch = self.transcript()
            for token in self.tokens[self.prompt_tokens :]:
                self._watch.push(token)
        return self._reached()

    def _reached(self) -> FinishReason | None:
        if self._watch and self._watch.stopped:
            return "stop"
        return "length" if len(self.tokens) >= self._end else None

    def transcript(self) -> Transcript:
        return Transcript(self._settings.tokenizer, self.tokens[: self.prompt_tokens], self._settings.stop)

    def scores(self, start: int, stop: int) -> tuple[list[float] | None, list[dict[int, float]] | None]:
        """The log-probabilities of that range of new tokens, and of the likeliest in their places."""
        if self._settings.logprobs is None:
            return None, None
        scores = self._scores[start:stop]
        return [own for own, _ in scores], [top for _, top in scores]

    def completion(self) -> Completion:
        """For a request that has ended."""
        reason = self.finish_reason() or "cancelled"
        new, transcript = self.tokens[self.prompt_tokens :], self.transcript()
        text = "".join(map(transcript.push, new)) + transcript.finish()
        return Completion(
            new, text, reason, self.prompt_tokens, *self.scores(0, len(new)), self._seconds[: len(new)]
        )


class Scoring(Request):
    """Fills `out` with each token's logits. Tokens after the first `prefill` run one a step, as generated ones do."""

    def __init__(self, tokens: list[int], prefill: int, out: Array, adapter: Adapter | None) -> None:
        super().__init__(tokens[:prefill], 0, None, len(tokens), adapter)
        self._all = tokens
        self._out = out

    def accept(self, logits: Array, draft: Sequence[int], now: float) -> FinishReason | None:
        for position, peak in enumerate(logits.max(axis=1).tolist(), self.wanted):
            if not math.isfinite(peak):
                raise self._not_finite(position)
        self._out[self.wanted : self.wanted + len(logits)] = logits
        self.wanted += len(logits)
        return self.recover()

    def recover(self) -> FinishReason | None:
        self.tokens += self._all[len(self.tokens) : self.wanted + 1]
        return "length" if self.wanted == len(self._all) else None
