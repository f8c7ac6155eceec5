"""Ensembles of Student-t mixtures, by EM on incomplete rows."""
