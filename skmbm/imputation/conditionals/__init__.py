"""The conditional distribution of one column given the others."""
