"""One request's choices while they are generated, as the event loop sees them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Self

from tensorsmith.errors import RunError
from tensorsmith.runtime.decoding import Piece, Stream
from tensorsmith.serving.calls import expired
from tensorsmith.serving.release import Release

MOST_TOKENS = 64
"""In one write. Tokens that a slow reader has not taken stay ids in their stream, and cost nobody else anything."""


class Job:
    """It holds its release until the last token. The deadline, or leaving its `with` block, cancels the rest."""

    def __init__(self, release: Release, deadline: float, on_first_token: Callable[[], None]) -> None:
        self.streams: list[Stream] = []
        self._loop = asyncio.get_running_loop()
        self._on_first_token: Callable[[], None] | None = on_first_token
        self._holds = ExitStack()
        self._holds.enter_context(release)
        self._holds.callback(self._loop.call_at(deadline, self._expire).cancel)
        self._unfinished: set[int] = set()
        self._unread: dict[int, None] = {}
        """The choices that may have a piece ready, in turn."""
        self._changed = asyncio.Event()
        self._failure: Exception | None = None
        self._over = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._end()

    def start(self, streams: Iterable[Stream], *, every_token: bool) -> None:
        """The one method for another thread, under which the job may end at any moment."""
        for stream in streams:
            self.streams.append(stream)
            if self._over:
                stream.cancel()
                return
        self._unfinished = set(range(len(self.streams)))
        post = self._loop.call_soon_threadsafe
        for index, stream in enumerate(self.streams):
            stream.follow(post, partial(self._hear, index), every_token=every_token)

    async def finish(self) -> None:
        """Returns when every choice has all its tokens."""
        while self._goes_on():
            await self._change()

    async def pieces(self, together: int) -> list[tuple[int, Piece]]:
        """Waits for the next ones, each with its choice's index. It returns none after the last.

        Up to `together` tokens of a choice that are all ready make one piece.
        """
        taken: list[tuple[int, Piece]] = []
        while not (taken or self.exhausted):
            if not self._unread:
                await self._change()
                continue
            while self._unread and len(taken) * together < MOST_TOKENS:
                del self._unread[index := next(iter(self._unread))]
                if (stream := self.streams[index]).ready:
                    taken.append((index, _take(stream, together)))
                if stream.ready:
                    self._unread[index] = None
        return taken

    @property
    def behind(self) -> bool:
        """Whether `pieces` may return without letting other tasks run."""
        return bool(self._unread)

    @property
    def exhausted(self) -> bool:
        """Whether the last piece has been taken. It raises what the job failed with."""
        return not (self._goes_on() or self._unread)

    def _goes_on(self) -> bool:
        if self._failure:
            raise self._failure
        return not self._over

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _hear(self, index: int, error: Exception | None) -> None:
        if self._over:
            return
        stream = self.streams[index]
        if self._on_first_token and stream.generated:
            self._on_first_token()
            self._on_first_token = None
        self._unread[index] = None
        self._changed.set()
        if error:
            self._end(error)
        elif stream.finished:
            self._unfinished.discard(index)
            try:
                stream.raise_if_failed()
            except RunError as failure:
                self._end(failure)
            if not self._unfinished:
                self._end()

    def _expire(self) -> None:
        self._end(expired(started=any(each.cached_tokens is not None for each in self.streams)))

    def _end(self, failure: Exception | None = None) -> None:
        if self._over:
            return
        self._over, self._failure = True, failure
        for stream in self.streams:
            stream.cancel()
        self._holds.close()
        self._changed.set()


def _take(stream: Stream, most: int) -> Piece:
    pieces = [next(stream)]
    while len(pieces) < most and stream.ready:
        pieces.append(next(stream))
    if len(pieces) == 1:
        return pieces[0]
    return Piece(
        "".join(each.text for each in pieces),
        [token for each in pieces for token in each.token_ids],
        pieces[-1].finish_reason,
        [score for each in pieces for score in each.logprobs or ()] or None,
        [top for each in pieces for top in each.top_logprobs or ()] or None,
    )
