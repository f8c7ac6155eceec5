"""The intercepts of the training groups at the levels after the primary one, for fills."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skmbm.groups.intercept_model import Grouping, InterceptModel
from skmbm.groups.panel_index import PanelIndex
from skmbm.groups.row_hashes import convert_hashes_to_codes

_ITERATION_COUNT = 25  # The first fifth is burn-in. Monte Carlo error adds 5% to the variances.


class LevelIntercepts(NamedTuple):
    """The posterior of one column's intercepts at one level. The last entry is the prior."""

    hashes: np.ndarray  # (groups,) sorted
    means: np.ndarray  # (groups + 1, dimensions)
    variances: np.ndarray  # (groups + 1,)
    is_outer: bool  # whether the primary groups are nested in these

    def find_groups(self, hashes: np.ndarray) -> np.ndarray:
        """Return the index of each of `hashes`, or that of the prior if it is unknown."""
        indices = self.hashes.searchsorted(hashes)
        return np.where(np.append(self.hashes, np.uint64(0))[indices] == hashes, indices, -1)


class LevelOffsets(NamedTuple):
    """The sum of the levels' intercepts in each row, and its variance in two parts."""

    means: np.ndarray | float = 0.0  # (rows, dimensions)
    outer_variances: np.ndarray | float = 0.0  # shared by the rows of a primary group
    crossed_variances: np.ndarray | float = 0.0


def fit_level_intercepts(residuals: np.ndarray, panel: PanelIndex) -> list[LevelIntercepts]:
    """Fit to (rows, dimensions) `residuals`, jointly with intercepts of the primary groups."""
    if (level_hashes := panel.keys.levels) is None or not level_hashes.size:
        return []
    primary = Grouping(panel.group_ids)
    levels = [Grouping(convert_hashes_to_codes(hashes)) for hashes in level_hashes.T]
    target_mask = np.ones(residuals.shape[1], bool)
    rows = Grouping(np.arange(len(panel)))
    model = InterceptModel.from_features(residuals, target_mask, rows, [*levels, primary])
    state = model.create_state(float(np.nanmean(residuals**2)) + 1e-9)
    rng = np.random.default_rng(0)
    effect_draws = []
    variance_draws = []
    for _ in range(_ITERATION_COUNT):
        effects = model.sample_effects(np.empty((len(panel), 0)), residuals, state, rng)[1]
        effect_draws.append([effects[k][level.first_rows] for k, level in enumerate(levels)])
        variance_draws.append(state.stds**2)
    burn_in = _ITERATION_COUNT // 5
    prior_variances = np.mean(variance_draws[burn_in:], axis=0)
    intercepts = []
    for k, level in enumerate(levels):
        hashes = level_hashes[level.first_rows, k]
        is_known = (np.bincount(level.codes, model.observed_mask) > 0) & (hashes != 0)
        draws = np.array([effects[k][is_known] for effects in effect_draws[burn_in:]])
        draws -= draws.mean(axis=1, keepdims=True)  # The regression's constant has their mean.
        means = np.vstack([draws.mean(axis=0), np.zeros(len(target_mask))])
        variances = np.append(draws.var(axis=0).mean(axis=1), prior_variances[k])
        is_outer = primary.is_nested_in(level)
        intercepts.append(LevelIntercepts(hashes[is_known], means, variances, is_outer))
    return intercepts


def predict_offsets(intercepts: Sequence[LevelIntercepts], panel: PanelIndex) -> LevelOffsets:
    """Return the offsets of the rows of `panel`, which are 0 if it has no further levels."""
    means, outer_variances, crossed_variances = LevelOffsets()
    if panel.keys.levels is not None:
        for level, hashes in zip(intercepts, panel.keys.levels.T, strict=False):
            indices = level.find_groups(hashes)
            means = means + level.means[indices]
            outer_variances = outer_variances + level.is_outer * level.variances[indices]
            crossed_variances = crossed_variances + (not level.is_outer) * level.variances[indices]
    return LevelOffsets(means, outer_variances, crossed_variances)
