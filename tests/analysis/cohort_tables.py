"""Six completions of one synthetic cohort. ``python cohort_tables.py FILE`` saves them for R."""

import sys

import numpy as np
import pandas as pd

from skmbm import stack_imputations

N_ROWS = 90


def make_cohort():
    """Return the incomplete table, and its completions."""
    rng = np.random.RandomState(0)  # Its stream never changes.
    age = rng.normal(60, 10, N_ROWS)
    stage = rng.randint(3, size=N_ROWS)
    clinic = np.arange(90) // 6
    risk = 0.05 * (age - 60) + 0.5 * stage
    complete = pd.DataFrame(
        {
            "age": age.round(1),
            "stage": np.array(["I", "II", "III"])[stage],
            "clinic": clinic,
            "pressure": (120 + 8 * risk + rng.normal(0, 11, 15)[clinic] + rng.normal(0, 10, 90)),
            "time": rng.exponential(np.exp(-risk)),
            "died": (rng.rand(N_ROWS) < 0.3 + 0.1 * stage).astype(int),
        }
    )
    missing_mask = pd.DataFrame(False, complete.index, complete.columns)
    missing_mask[["age", "stage"]] = rng.rand(N_ROWS, 2) < 0.15
    donors = (complete.sample(frac=1, random_state=rng, ignore_index=True) for _ in range(6))
    return complete.mask(missing_mask), [complete.mask(missing_mask, donor) for donor in donors]


if __name__ == "__main__":
    stack_imputations(*make_cohort()).to_csv(sys.argv[1], index=False, na_rep="NA")
