"""Cameras, microphones, recordings, the clock and MQTT devices in; records out.

`loop.py` is the one loop behind `run` and `serve`. It hands what arrives to a `Site`, to decide.
"""
