"""Parzen windows: one kernel on each training row."""
