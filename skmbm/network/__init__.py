"""Bayesian networks of probability tables or Parzen conditionals, on NumPy arrays."""
