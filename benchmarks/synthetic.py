"""Simulated tables of any size."""

import numpy as np


def make_nonlinear_table(n_rows, n_columns=20, seed=0):
    """Return noisy linear, sine, absolute-value and product functions of four latent factors."""
    rng = np.random.default_rng(seed)
    loadings_rng = np.random.default_rng(0)  # Every `seed` samples the same distribution.
    factors = rng.normal(size=(n_rows, 4))
    table = np.empty((n_rows, n_columns))
    for j in range(n_columns):
        a, b = (factors @ loadings_rng.normal(size=4) / 2 for _ in range(2))
        signal = [a, np.sin(2 * a) + b / 2, np.abs(a) + b / 2, a * b / 2 + a][j % 4]
        table[:, j] = signal + 0.2 * rng.normal(size=n_rows)
    return table


def make_low_rank_table(n_rows, n_columns, rank=10, seed=0):
    """Return a matrix of rank `rank` plus noise that contributes a fifth of the variance."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(n_rows, rank)) @ rng.normal(size=(rank, n_columns)) / rank**0.5
    return signal + 0.5 * rng.normal(size=signal.shape)
