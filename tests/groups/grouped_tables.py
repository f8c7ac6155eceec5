"""Simulated tables with groups and time."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from skmbm import GibbsImputer
from tests.masking import mask_cells


def create_imputer(**options):
    return GibbsImputer(random_state=0, **options).set_output(transform="pandas")


def make_schools(n_groups=40, group_size=12, seed=0):
    """Return pupils with a school effect, a clustered label and two constant columns."""
    rng = np.random.default_rng(seed)
    school = np.repeat(np.arange(n_groups), group_size)
    budget, effect, track_effect = rng.normal(size=(3, n_groups))
    ability = rng.normal(size=len(school))
    score = ability + (budget + 2 * effect)[school] + 0.5 * rng.normal(size=len(school))
    return pd.DataFrame(
        {
            "school": school,
            "ability": ability,
            "score": score,
            "track": np.where(
                3 * track_effect[school] + rng.normal(size=len(school)) > 0, "a", "b"
            ),
            "budget": budget[school],
            "region": rng.choice(["north", "south", "west"], n_groups)[school],
        }
    )


def make_visits(n_groups=30, group_size=20, seed=0, persistence=0.95):
    """Return daily visits with an autoregressive level and a persistent state."""
    rng = np.random.default_rng(seed)
    innovations = rng.normal(size=(3, n_groups, group_size)) * np.sqrt(1 - persistence**2)
    innovations[..., 0] = rng.normal(size=(3, n_groups))
    level, other, state = lfilter([1], [1, -persistence], innovations).reshape(3, -1)
    return pd.DataFrame(
        {
            "patient": np.repeat([f"p{seed}-{k}" for k in range(n_groups)], group_size),
            "day": np.tile(np.arange(group_size), n_groups),
            "level": level,
            "other": other + 0.5 * level,
            "state": np.array(["low", "middle", "high"])[np.digitize(state, [-0.5, 0.5])],
        }
    )


def add_missing_values(
    table, missing_rate=0.2, seed=1, complete_columns=("school", "patient", "day")
):
    """Mask the cells of `table`, except its keys."""
    return mask_cells(table, missing_rate, seed, table.columns.difference(complete_columns))


def compute_error(X_true, X_missing, X_filled, column):
    """Return the RMSE of the imputations of `column`, or the error rate for labels."""
    missing_mask = X_missing[column].isna()
    if pd.api.types.is_numeric_dtype(X_true[column]):
        return np.sqrt(((X_filled[column] - X_true[column])[missing_mask] ** 2).mean())
    return (X_filled[column] != X_true[column])[missing_mask].mean()
