"""Simulated runs of missing values, in one column or in entire rows, to validate the models on."""

import numpy as np

from skmbm.groups.panel_index import PanelIndex

_ROW_BUDGET = 6000  # A longer table is sampled, and a short one is repeated up to half of it.
_MAX_REPEAT_COUNT = 8
_SEGMENT_LENGTH = 500
_MASKED_FRACTION = 0.125
_DEFAULT_LENGTHS = np.array([1, 4, 16])


def sample_validation_rows(panel: PanelIndex, seed: int) -> tuple[np.ndarray, PanelIndex]:
    """Return the indices in `panel` of the rows of a validation table, and its index."""
    sample = panel.sample_rows(_ROW_BUDGET, _SEGMENT_LENGTH, seed)
    repeat_count = int(np.clip(_ROW_BUDGET // (2 * len(sample)), 1, _MAX_REPEAT_COUNT))
    row_indices = np.tile(sample, repeat_count)
    groups = panel.group_ids[row_indices] + np.arange(repeat_count).repeat(len(sample)) * len(panel)
    return row_indices, PanelIndex(panel.keys.take(row_indices)._replace(groups=groups))


def sample_runs(missing_mask: np.ndarray, row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of runs in a validation table that was built from `row_count` rows.

    Half of the masked rows are in runs as long as those of `missing_mask`, if there are any.
    """
    starts, stops = np.flatnonzero(np.diff(np.r_[0, missing_mask, 0])).reshape(-1, 2).T
    lengths = np.r_[_DEFAULT_LENGTHS, stops - starts]
    row_fractions = np.r_[
        np.full(len(_DEFAULT_LENGTHS), 1 / len(_DEFAULT_LENGTHS)),
        (stops - starts) / max(missing_mask.sum(), 1),
    ]
    lengths = lengths.clip(max=max(int(_MASKED_FRACTION * row_count), 1))
    run_rates = row_fractions / row_fractions.sum() / lengths * _MASKED_FRACTION
    size = len(missing_mask)
    run_count = int(np.ceil(run_rates.sum() * size))
    run_lengths = rng.choice(lengths, run_count, p=run_rates / run_rates.sum())
    starts = rng.integers(size, size=run_count)
    steps = np.bincount(starts, minlength=size)
    steps -= np.bincount(starts + run_lengths, minlength=size)[:size]
    return steps.cumsum() > 0
