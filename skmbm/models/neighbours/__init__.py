"""Kernel-weighted averages of the training rows, with learned costs."""
