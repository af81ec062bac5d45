"""Choosing signals, places, threads and early exit for a budget of time and energy."""
