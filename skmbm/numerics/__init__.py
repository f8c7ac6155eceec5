"""Numerical routines that the models share. They import nothing else from skmbm."""
