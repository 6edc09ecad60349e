"""Spares a request that comes again, the same but for its id, its parsing, which is most of what a cache hit costs."""

from __future__ import annotations

import math
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter

from tensorsmith.errors import InputError
from tensorsmith.serving.calls import Call
from tensorsmith.serving.inference.parameters import LONGEST_TEXT

REMEMBERED, REMEMBERED_BYTES = 512, 16 << 10
FIELDS = attrgetter(*[field.name for field in fields(Call)])
ID = re.compile(rb'"id" ?: ?"([ !#-\[\]-~]{0,%d})"' % LONGEST_TEXT)
"""One that is ASCII and has no escapes, so that its bytes are its text."""
EDGE = 512
"""An id is looked for this near to either end of the JSON. The tensors lie between."""

Read = Callable[[bytes, bytes | None, float, float], tuple[Call, Mapping[str, bool]]]
"""`Reader.read`."""


def remembering(read: Read) -> Read:
    """The calls of one body share its inputs, which nothing changes."""
    # From a start of 0, a call's deadline is the time that it allows itself.
    recall = lru_cache(REMEMBERED)(lambda body, json_length: read(body, json_length, 0.0, math.inf))
    # No client knows the mask. So if it is read as the id, what it replaced was the id.
    mask = secrets.token_hex(12)

    def read_or_recall(
        body: bytes, json_length: bytes | None, start: float, deadline: float
    ) -> tuple[Call, Mapping[str, bool]]:
        if len(body) > REMEMBERED_BYTES:
            return read(body, json_length, start, deadline)
        if not (found := _find_id(body, json_length)):
            known, wanted = recall(body, json_length)
            return _copy(known, start, deadline), wanted
        with suppress(InputError):
            known, wanted = recall(*_with_id(mask, found, json_length))
            if known.id == mask:
                call = _copy(known, start, deadline)
                call.id = found[1].decode()
                return call, wanted
        # An error then quotes the client's own bytes.
        return read(body, json_length, start, deadline)

    return read_or_recall


def _copy(known: Call, start: float, deadline: float) -> Call:
    call = Call(*FIELDS(known))
    call.deadline = min(deadline, start + known.deadline)
    return call


def _find_id(body: bytes, json_length: bytes | None) -> re.Match[bytes] | None:
    """What looks like the request's id."""
    if json_length is not None and not (json_length.isdigit() and len(json_length) < 20):
        return None
    end = len(body) if json_length is None else min(len(body), int(json_length))
    return ID.search(body, 0, min(EDGE, end)) or ID.search(body, end - EDGE, end)


def _with_id(id: str, found: re.Match[bytes], json_length: bytes | None) -> tuple[bytes, bytes | None]:
    body, (first, last) = found.string, found.span(1)
    length = json_length and b"%d" % (int(json_length) + len(id) - (last - first))
    return b"".join([body[:first], id.encode(), body[last:]]), length
