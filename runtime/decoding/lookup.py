"""Guesses how a sequence goes on from where its last tokens appeared before, and how likely that is."""

from __future__ import annotations

import sys
from collections.abc import Iterator

PRIOR = (0.0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85)
"""By the length of a match, how often the token after it comes again. The last stands for longer matches too."""
LONGEST_MATCH = len(PRIOR) - 1
LEARNING_RATE = 0.1
LONGEST_REPLAY = 64
"""After more new tokens than this it starts from the last ones, and learns nothing from the others."""
LETTERS = sys.maxunicode + 1


class Lookup:
    """Follows one sequence. Each new token shows whether the guess was right, drafted or not, so learning is free."""

    def __init__(self) -> None:
        self._rates = list(PRIOR)
        self._text = ""
        """A letter for each token seen, so that `str` does the searching."""
        self._source = 0
        self._matched = 0
        """The last `_matched` tokens also stand before `_source`."""

    def guesses(self, tokens: list[int]) -> Iterator[tuple[int, float]]:
        """Without end, the next tokens, each with the chance that it and all before it are right."""
        self._follow(tokens)
        matched, chance, period = self._matched, 1.0, len(tokens) - self._source
        ahead = 0
        while matched:
            chance *= self._rates[min(matched + ahead, LONGEST_MATCH)]
            # A copy that reaches the end goes on with what it has copied.
            yield tokens[self._source + ahead % period], chance
            ahead += 1

    def _follow(self, tokens: list[int]) -> None:
        seen, rates = len(self._text), self._rates
        self._text += "".join([chr(token % LETTERS) for token in tokens[seen:]])
        if not seen or len(tokens) - seen > LONGEST_REPLAY:
            self._search(len(tokens))
            return
        for place in range(seen, len(tokens)):
            if matched := self._matched:
                right = tokens[place] == tokens[self._source]
                rates[matched] += LEARNING_RATE * (right - rates[matched])
                if right:
                    self._source += 1
                    self._matched = min(matched + 1, LONGEST_MATCH)
                    continue
            self._search(place + 1)

    def _search(self, end: int) -> None:
        """Finds the longest earlier match of the tokens before `end`, and the latest among equals."""
        text, matched, source = self._text, 0, end - 1
        while matched < min(LONGEST_MATCH, end - 1):
            if (found := text.rfind(text[end - matched - 1 : end], 0, source)) < 0:
                break
            matched += 1
            source = found + matched
        self._source, self._matched = source, matched
