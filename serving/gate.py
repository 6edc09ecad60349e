"""Load shedding: so many requests in service, so many waiting in order, and an immediate refusal for the rest."""

from __future__ import annotations

import asyncio

from tensorsmith.serving.calls import Shed, expired


class Gate:
    """For one event loop."""

    def __init__(self, places: int, queue: int, room: int) -> None:
        """`room` is the bytes of bodies that may be held at once."""
        self._places, self._queue, self._room = places, queue, room
        self._waiting: dict[asyncio.Future[None], None] = {}
        self.inside = 0
        self.held = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def crowded(self) -> bool:
        """Whether `enter` would wait or refuse."""
        return self.inside >= self._places

    def require_room(self) -> None:
        """Refuses as `enter` would at this moment."""
        if self.inside >= self._places and len(self._waiting) >= self._queue:
            raise Shed("overload", "the server has more requests than it can take. Try again")

    async def enter(self, deadline: float) -> None:
        """If it returns, `leave` must follow."""
        if self.inside < self._places:
            self.inside += 1
            return
        self.require_room()
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = None
        try:
            async with asyncio.timeout_at(deadline):
                await turn
        except BaseException as error:
            self._waiting.pop(turn, None)
            if turn.done() and not turn.cancelled():
                self.leave()
            if isinstance(error, TimeoutError):
                raise expired(started=False) from None
            raise

    def leave(self) -> None:
        """The place passes straight to the longest waiter, so that no newcomer takes it."""
        while self._waiting:
            del self._waiting[turn := next(iter(self._waiting))]
            if not turn.done():
                turn.set_result(None)
                return
        self.inside -= 1

    def hold(self, size: int) -> None:
        """If it returns, `drop` must follow. A body that is alone always fits."""
        if self.held and self.held + size > self._room:
            raise Shed("memory", "the server holds as many request bodies as it has room for. Try again")
        self.held += size

    def drop(self, size: int) -> None:
        self.held -= size
