"""A connection's transport, on which the head of a reply can wait for its body.

uvicorn writes the two apart. That is two system calls and two packets, which for a small model cost more than it does.
"""

from __future__ import annotations

import asyncio
from typing import Any


class Wire:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""
        self.hold_next = False
        """Set, it keeps the next write back until the one after."""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self.hold_next:
            self.hold_next, self._head = False, data
        elif head := self._head:
            self._head = b""
            self._transport.writelines((head, data))
        else:
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
