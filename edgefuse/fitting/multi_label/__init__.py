"""Fitting where each class is its own yes or no, and all of them share one calibration."""
