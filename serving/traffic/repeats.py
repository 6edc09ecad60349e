"""Spares a request that comes again byte for byte its parsing, which is most of what a cache hit costs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter

from tensorsmith.serving.calls import Call

REMEMBERED, REMEMBERED_BYTES = 512, 16 << 10
FIELDS = attrgetter(*[field.name for field in fields(Call)])

Read = Callable[[bytes, bytes | None, float, float], tuple[Call, Mapping[str, bool]]]
"""`Reader.read`."""


def remembering(read: Read) -> Read:
    """The calls of one body share its inputs, which nothing changes."""
    recall = lru_cache(REMEMBERED)(read)

    def read_or_recall(
        body: bytes, json_length: bytes | None, start: float, deadline: float
    ) -> tuple[Call, Mapping[str, bool]]:
        if len(body) > REMEMBERED_BYTES:
            return read(body, json_length, start, deadline)
        # From a start of 0, its deadline is the time that it allows itself.
        known, wanted = recall(body, json_length, 0.0, math.inf)
        call = Call(*FIELDS(known))
        call.deadline = min(deadline, start + known.deadline)
        return call, wanted

    return read_or_recall
