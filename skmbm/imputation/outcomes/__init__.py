"""Outcome regressions with which the conditionals must be compatible: declared or detected."""
