"""One completion, read as it is generated."""

from __future__ import annotations

from typing import Self

from tensorsmith.runtime.decoding.driver import Driver
from tensorsmith.runtime.decoding.pump import Notify, Post, Pump
from tensorsmith.runtime.decoding.requests import Generation
from tensorsmith.runtime.decoding.results import Completion, Piece


class Stream:
    """Yields a `Piece` for each token. Leaving its `with` block, or dropping it, cancels what is left.

    One thread reads at a time. Tokens that other callers' steps make meanwhile are kept until they are read.
    """

    def __init__(self, driver: Driver, pump: Pump, request: Generation) -> None:
        self._driver = driver
        self._pump = pump
        self._request = request
        self._transcript = request.transcript()
        self._read = 0
        self._ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        if self._ended:
            raise StopIteration
        try:
            return self._next_piece()
        except BaseException:
            self._ended = True
            self.cancel()
            raise

    def _next_piece(self) -> Piece:
        request, start = self._request, self._read
        place = request.prompt_tokens + start
        self._driver.wait(request, place)
        # The outcome is read first: once it is set, no token follows.
        ended = request.outcome is not None
        tokens = request.tokens[place : place + 1]
        text = "".join(map(self._transcript.push, tokens))
        self._read += len(tokens)
        reason = None
        # The tokens before a failure are good, and are given before it is raised.
        if ended and len(request.tokens) <= place + (not isinstance(request.outcome, Exception)):
            self._ended = True
            reason = request.finish_reason()
            text += self._transcript.finish()
        return Piece(text, tokens, reason, *request.scores(start, self._read))

    def follow(self, post: Post, notify: Notify, *, every_token: bool = True) -> None:
        """Has the decoder's pump run its steps, for a reader that takes a piece only when one is `ready`.

        `notify` is posted at its first token and at its end, and with `every_token` for those between.
        """
        self._pump.follow(self._request, post, notify, every_token=every_token)

    @property
    def ready(self) -> bool:
        """Whether there is a next piece, or an error, that takes no waiting."""
        return not self._ended and (self.finished or self.generated > self._read)

    @property
    def finished(self) -> bool:
        """Whether it has all its tokens, read or not."""
        return self._request.outcome is not None

    def raise_if_failed(self) -> None:
        self._request.finish_reason()

    @property
    def generated(self) -> int:
        return len(self._request.tokens) - self._request.prompt_tokens

    @property
    def cached_tokens(self) -> int | None:
        """How many of the prompt's tokens the prefix cache had. None until it has run."""
        return self._request.cached

    def completion(self) -> Completion:
        """Waits for the end, and returns the whole, whatever was read of it."""
        try:
            self._driver.wait(self._request)
        finally:
            self.cancel()
        return self._request.completion()

    def cancel(self) -> None:
        """Ends it with "cancelled" after the tokens that it has, unless it has ended. Any thread may call this."""
        self._driver.cancel([self._request])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self.cancel()
