"""The text of a completion as it grows, without anything that is or may become a stop string."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.runtime.decoding.tokenizer import Detokenizer, Tokenizer


class Transcript:
    def __init__(self, tokenizer: Tokenizer | None, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.stopped = False
        self._detokenizer = Detokenizer(tokenizer, prompt) if tokenizer else None
        self._stop = stop
        self._held = ""

    def push(self, token: int) -> str:
        """The text that is certain now, and was not before."""
        return self._release(self._detokenizer.push(token)) if self._detokenizer else ""

    def finish(self) -> str:
        """What was held back for tokens that did not come."""
        return (self._release(self._detokenizer.flush()) + self._held) if self._detokenizer else ""

    def _release(self, new: str) -> str:
        if not self._stop:
            return new
        if self.stopped:
            return ""
        text = self._held + new
        if found := [place for stop in self._stop if (place := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        certain = min(_start_of_partial(text, stop) for stop in self._stop)
        self._held = text[certain:]
        return text[:certain]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    place = text.find(stop[0], max(0, len(text) - len(stop)))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) if place < 0 else place
