"""Recipes: the YAML file that says what to compile, read into checked and frozen sections."""

from tensorsmith.compiler.recipe.file import RecipeFile
from tensorsmith.compiler.recipe.loading import load_recipe
from tensorsmith.compiler.recipe.schema import json_schema
from tensorsmith.compiler.recipe.sections import (
    AUTO,
    GENERATED,
    AdaptersSection,
    AutoSection,
    AxisSection,
    DataSection,
    GatesSection,
    Goal,
    InputSection,
    ModelSection,
    PageKvSection,
    PassesSection,
    PlaceTablesSection,
    QuantizeSection,
    QuantizeTablesSection,
    Recipe,
    RouterSection,
    SplitSection,
    TargetName,
    TargetSection,
)

__all__ = [
    "AUTO",
    "GENERATED",
    "AdaptersSection",
    "AutoSection",
    "AxisSection",
    "DataSection",
    "GatesSection",
    "Goal",
    "InputSection",
    "ModelSection",
    "PageKvSection",
    "PassesSection",
    "PlaceTablesSection",
    "QuantizeSection",
    "QuantizeTablesSection",
    "Recipe",
    "RecipeFile",
    "RouterSection",
    "SplitSection",
    "TargetName",
    "TargetSection",
    "json_schema",
    "load_recipe",
]
