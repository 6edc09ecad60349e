"""`place_tables`: orders each table's rows by their use, and divides a budget of memory among the tables."""

from tensorsmith.passes.place_tables.use import Use

__all__ = ["Use"]
