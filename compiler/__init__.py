"""Recipes in, artifacts out: export, the list of stages, calibration, validation and the report."""
