"""The config: its dataclasses, their checks, the YAML, and the table of kinds."""
