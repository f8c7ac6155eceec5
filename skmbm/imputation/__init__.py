"""Proper multiple imputation from a Markov blanket model."""
