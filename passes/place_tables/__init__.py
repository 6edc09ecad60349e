"""`place_tables`: orders each table's rows by their use, and divides a budget of memory among the tables."""

from tensorsmith.passes.place_tables.placement import PlacementLog
from tensorsmith.passes.place_tables.placing import Ask, place_tables
from tensorsmith.passes.place_tables.use import Use

__all__ = ["Ask", "PlacementLog", "Use", "place_tables"]
