"""Guesses how a sequence goes on from where its last tokens appeared before, and how likely that is."""

from __future__ import annotations

import sys
from collections.abc import Iterator

PRIOR_ODDS = (0.0, 0.22, 0.7, 1.2, 1.9, 2.6, 3.5, 4.5, 7.0)
"""By the length of a match, the odds that the token after it comes again. The last stands for longer ones too."""
LONGEST_MATCH = len(PRIOR_ODDS) - 1
LEARNING_RATE = 0.2
LONGEST_REPLAY = 64
"""After more new tokens than this it starts from the last ones, and learns nothing from the others."""
LETTERS = sys.maxunicode + 1


class Lookup:
    """Follows one sequence. Each new token shows whether the guess was right, drafted or not, so learning is free."""

    def __init__(self, tokens: list[int], end: int) -> None:
        """`tokens` is the sequence's own list, which grows to a length of `end` at most."""
        self._tokens = tokens
        self._end = end
        self._odds = list(PRIOR_ODDS)
        self._trust = 1.0
        """Scales all odds, so that what one length of match shows counts for the others."""
        self._text = ""
        """A letter for each token seen, so that `str` does the searching."""
        self._source = 0
        self._matched = 0
        """The last `_matched` tokens seen also stand before `_source`."""

    def follow(self) -> float:
        """Takes in the new tokens, and returns the chance that its first guess is right."""
        tokens, seen = self._tokens, len(self._text)
        if not seen or len(tokens) - seen > LONGEST_REPLAY:
            self._text += "".join([chr(token % LETTERS) for token in tokens[seen:]])
            self._search()
        for token in tokens[len(self._text) :]:
            self._text += chr(token % LETTERS)
            if matched := self._matched:
                right = token == tokens[self._source]
                change = 1 + LEARNING_RATE * (right - self._chance(matched))
                self._odds[matched] *= change
                self._trust *= change
                if right:
                    self._source += 1
                    self._matched += matched < LONGEST_MATCH
                    continue
            self._search()
        return self._chance(self._matched)

    def guesses(self) -> Iterator[tuple[int, float]]:
        """After `follow`, the next tokens, each with the chance that it and all before it are right."""
        tokens, chance = self._tokens, 1.0
        # A step gives one token more than it was drafted.
        for ahead in range(self._end - len(tokens) - 1 if self._matched else 0):
            chance *= self._chance(min(self._matched + ahead, LONGEST_MATCH))
            # A copy that reaches the end goes on with what it has copied.
            yield tokens[self._source + ahead % (len(tokens) - self._source)], chance

    def _chance(self, matched: int) -> float:
        odds = self._odds[matched] * self._trust
        return odds / (1 + odds)

    def _search(self) -> None:
        """Finds the longest earlier match of the last tokens seen, and the latest among equals."""
        text, matched, source = self._text, 0, len(self._text) - 1
        while matched < LONGEST_MATCH and (found := text.rfind(text[-matched - 1 :], 0, source)) >= 0:
            matched += 1
            source = found + matched
        self._source, self._matched = source, matched
