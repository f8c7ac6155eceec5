"""The one way in which tests remove cells from a table completely at random."""

import numpy as np


def mask_cells(table, rate=0.2, seed=0, columns=None):
    """Return a copy of `table`, an array or a pandas frame, with a fraction `rate` set missing.

    `seed` is an integer or a generator. `columns` restricts the mask to those names or indices.
    """
    rng = seed if hasattr(seed, "random") else np.random.default_rng(seed)
    missing_mask = rng.random(table.shape) < rate
    is_frame = hasattr(table, "columns")
    if columns is not None:
        names = table.columns if is_frame else range(table.shape[1])
        missing_mask &= np.array([name in columns for name in names])
    return table.mask(missing_mask) if is_frame else np.where(missing_mask, np.nan, table)
