"""Sensor health: checks on each reading, fault detection over time (`watch.py`), and the veto."""
