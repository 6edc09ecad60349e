"""Reads the YAML files that users write, such as recipes, and names the line of each fault."""
