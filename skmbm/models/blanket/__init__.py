"""The Markov blanket model on NumPy arrays."""
