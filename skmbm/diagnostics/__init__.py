"""Diagnostics of a Markov blanket model, and Markov network structure learning."""
