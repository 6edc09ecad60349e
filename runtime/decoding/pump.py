"""Steps a decoder for readers that cannot wait, such as an event loop's, in one thread that lives while they do."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tensorsmith.errors import RunError
from tensorsmith.runtime.decoding.driver import Driver
from tensorsmith.runtime.decoding.requests import Request

GATHER_SECONDS = 0.1
"""Quicker steps are reported together, since each report takes a core from a step. First tokens and ends never wait."""
SECONDS_A_FOLLOWER = 0.0125
"""Few followers wait less, since their reports cost less."""

Post = Callable[[Callable[[], None]], object]
"""Has the reader's own thread make a call, as `loop.call_soon_threadsafe` does."""
Notify = Callable[[Exception | None], None]
"""Gets the error that stopped the pump and cancelled the request, if there was one."""


@dataclass(slots=True, eq=False)
class Follower:
    request: Request
    post: Post
    notify: Notify
    every_token: bool
    told: int
    """How many of the request's tokens it knows of."""

    def has_news(self, due: bool) -> bool:
        request = self.request
        return request.outcome is not None or (
            len(request.tokens) > self.told
            and (self.told == request.prompt_tokens or (due and self.every_token))
        )


class Pump:
    """To the driver it is one more caller that waits, so it shares the steps with any others."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._followers: list[Follower] = []
        self._lock = threading.Lock()
        self._running = False
        self._due = 0.0

    def follow(self, request: Request, post: Post, notify: Notify, *, every_token: bool) -> None:
        """For a request that is submitted. Followers with equal `post`s are notified in one call of it."""
        with self._lock:
            if not self._running:
                try:
                    # No daemon, since a process that exits under a step can crash.
                    threading.Thread(target=self._run, name="tensorsmith pump", daemon=False).start()
                except RuntimeError as error:
                    raise RunError(f"cannot start a thread to generate in: {error}") from None
                self._running = True
            self._followers.append(Follower(request, post, notify, every_token, request.prompt_tokens))

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._followers:
                    self._running = False
                    return
            try:
                self._driver.wait_until(self._has_news)
            except Exception as error:
                with self._lock:
                    lost, self._followers = self._followers, []
                self._tell(lost, error)
                self._driver.cancel(each.request for each in lost)
            else:
                self._tell(self._take_news(), None)

    def _has_news(self) -> bool:
        due = time.monotonic() >= self._due
        return any(each.has_news(due) for each in self._followers)

    def _take_news(self) -> list[Follower]:
        now = time.monotonic()
        if due := now >= self._due:
            self._due = now + min(GATHER_SECONDS, SECONDS_A_FOLLOWER * len(self._followers))
        news, staying = [], []
        with self._lock:
            for each in self._followers:
                # The outcome is read first, so that none leaves without being told of it.
                if each.request.outcome is None:
                    staying.append(each)
                if each.has_news(due):
                    each.told = len(each.request.tokens)
                    news.append(each)
            self._followers = staying
        return news

    def _tell(self, followers: Sequence[Follower], error: Exception | None) -> None:
        groups: dict[Post, list[Follower]] = {}
        for each in followers:
            groups.setdefault(each.post, []).append(each)
        for post, group in groups.items():
            try:
                post(partial(_notify, group, error))
            except RuntimeError:
                # Its event loop has closed.
                self._driver.cancel(each.request for each in group)


def _notify(followers: Sequence[Follower], error: Exception | None) -> None:
    for each in followers:
        each.notify(error)
