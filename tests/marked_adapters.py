"""Adapters whose every weight is one number, so that a stand-in for a graph can tell which it was given."""

import numpy as np

from tensorsmith.adapters import BASE, AdapterRecord, Site
from tensorsmith.runtime.adapters import Packed

SITE = Site("layer", 5, 7)


def marked_record(resident, routed=False, max_rank=3):
    return AdapterRecord([SITE], max_rank, resident, "fp32", routed=routed)


def marked(mark, rank=None):
    rank = rank or 1 + mark % 3
    return Packed(np.array([[0, rank]]), np.full(SITE.size(rank), mark, np.float32))


def mark_in(weights, index, slot):
    """0 for the base model."""
    if slot == BASE:
        return 0
    (mark,) = set(weights[slot, : SITE.size(index[slot, 0, 1])].tolist())
    return int(mark)
