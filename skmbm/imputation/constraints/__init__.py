"""Gibbs updates that satisfy the table's bounds and rules."""
