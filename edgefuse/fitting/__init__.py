"""Fitting an artifact to labelled rows, and changing one. Start at `pipeline.py`."""
