"""Rules that relate a numeric column's values within a series.

Each rule gives limits for a cell from the observed values of other rows, so none is extrapolated
to a series that contradicts it. Methods take encoded values that are sorted as in `panel`.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from skmbm.groups.model import GroupedModel
from skmbm.groups.panel_index import GroupKeys, PanelIndex

_MIN_SUPPORT = 50  # The number of steps or cells that must confirm a rule.
_MAX_VIOLATION_RATE = 0.005  # For entry errors and replaced meters.
_MIN_PHASE_COUNT = 6  # Observed values per phase.
_CALENDAR_TOLERANCE = 0.1  # Years and months vary in length, but an age in them is an integer.


class MonotonicRule(NamedTuple):
    """The column never falls in time or, if `sign` is -1, never rises."""

    column: int
    sign: int

    def describe(self) -> str:
        """Return the rule as a predicate of the column."""
        return f"never {'falls' if self.sign > 0 else 'rises'} within a series"

    def compute_limits(self, values: np.ndarray, panel: PanelIndex, is_causal: bool) -> np.ndarray:
        """Return the (2, rows) adjacent observed values, in increasing order; NaN is no limit."""
        limits = np.append(values, np.nan)[_find_neighbours(values, panel, is_causal)][:: self.sign]
        return np.where(limits[0] > limits[1], np.nan, limits)

    def adjust_draws(self, draws: np.ndarray, values: np.ndarray, panel: PanelIndex) -> np.ndarray:
        """Return `draws` sorted within each run of missing `values`."""
        is_fixed = ~np.isnan(values) | np.isnan(_get_times(panel))
        run_ids = (panel.is_group_start | is_fixed | np.roll(is_fixed, 1)).cumsum()
        return draws[np.lexsort((self.sign * draws, run_ids))]


class LinearTimeRule(NamedTuple):
    """The column is `slope` times the time, plus a constant of the group, as an age is."""

    column: int
    slope: float
    is_integer: bool

    def describe(self) -> str:
        """Return the rule as a predicate of the column."""
        return "changes at one constant rate within every series"

    def compute_changes(self, lags: np.ndarray) -> np.ndarray:
        """Return the change of the column over `lags`; NaN if rounding makes it ambiguous."""
        changes = self.slope * lags
        if not self.is_integer:
            return changes
        rounded = np.rint(changes)
        return np.where(np.abs(changes - rounded) < _CALENDAR_TOLERANCE, rounded, np.nan)

    def compute_limits(self, values: np.ndarray, panel: PanelIndex, is_causal: bool) -> np.ndarray:
        """Return two equal limits, where the adjacent observed values imply one value."""
        times = _get_times(panel)
        neighbours = _find_neighbours(values, panel, is_causal)
        changes = self.compute_changes(times - times[neighbours])
        before, after = np.append(values, np.nan)[neighbours] + changes
        is_contradicted = np.abs(before - after) > 1e-6 * np.abs(changes).sum(axis=0)
        implied = np.where(is_contradicted, np.nan, np.where(np.isnan(before), after, before))
        return np.array([implied, implied])

    def adjust_draws(self, draws: np.ndarray, values: np.ndarray, panel: PanelIndex) -> np.ndarray:
        """Return `draws` continued from the first one, in groups without observed `values`."""
        times = _get_times(panel)
        first_rows = panel.group_starts[panel.group_ids]
        implied = draws[first_rows] + self.compute_changes(times - times[first_rows])
        is_unobserved = panel.sum_visible_rows(~np.isnan(values), is_causal=False) == 0
        return np.where(is_unobserved & ~np.isnan(implied), implied, draws)


class ZeroPhaseRule(NamedTuple):
    """The column is 0 at some phases of its season, such as the hours of the night."""

    column: int
    period: float
    origin: float  # a time of phase 0
    zero_mask: np.ndarray  # (phases,) for all groups
    is_by_group: bool = False  # whether a group's own zeros imply further phases

    def describe(self) -> str:
        """Return the rule as a predicate of the column."""
        if self.is_by_group:
            return (
                f"is 0 at each series' own subset of the {len(self.zero_mask)} times of its season"
            )
        return f"is 0 at {self.zero_mask.sum()} of the {len(self.zero_mask)} times of its season"

    def compute_phases(self, times: np.ndarray) -> np.ndarray:
        """Return the index of the nearest phase of each of `times`."""
        positions = np.nan_to_num(times - self.origin) / self.period % 1 * len(self.zero_mask)
        return np.rint(positions).astype(np.intp) % len(self.zero_mask)

    def compute_limits(self, values: np.ndarray, panel: PanelIndex, is_causal: bool) -> np.ndarray:
        """Return limits of 0 at the zero phases, unless an adjacent cycle has another value."""
        times = _get_times(panel)
        phases = self.compute_phases(times)
        keys = panel.group_ids * len(self.zero_mask) + phases
        order = keys.argsort(kind="stable")
        phase_panel = PanelIndex(GroupKeys(keys[order], times[order]))
        neighbours = _find_neighbours(values[order], phase_panel, is_causal)
        is_zero = self.zero_mask[phases]
        if self.is_by_group:
            flags = np.c_[values == 0, np.abs(values) > 0] & ~np.isnan(times)[:, None]
            zero_counts, nonzero_counts = phase_panel.sum_visible_rows(flags[order], is_causal).T
            is_zero[order] |= (zero_counts >= _MIN_PHASE_COUNT) & (nonzero_counts == 0)
        is_zero &= ~np.isnan(times)
        is_zero[order] &= ~np.append(values[order], 0)[neighbours].any(axis=0)
        return np.tile(np.where(is_zero, 0.0, np.nan), (2, 1))

    def adjust_draws(self, draws: np.ndarray, values: np.ndarray, panel: PanelIndex) -> np.ndarray:
        """Return `draws`, since the limits suffice."""
        return draws


type SeriesRule = MonotonicRule | LinearTimeRule | ZeroPhaseRule


def find_series_rules(model: GroupedModel, excluded_columns: Collection[int]) -> list[SeriesRule]:
    """Return the rules that the training rows of `model`, which has a time column, confirm."""
    table_model = model.table_model
    panel = model.training_data.panel
    rules: list[SeriesRule] = []
    for active_index, process in model.univariate_models.processes.items():
        column = int(table_model.active_columns[active_index])
        if column in excluded_columns or table_model.scaling.layout.n_labels[column]:
            continue
        values = model.training_data.rows[:, column]
        rows = np.flatnonzero(~np.isnan(values + _get_times(panel)))
        is_integer = table_model.ranges.take_column(column).is_integer
        rules += _find_step_rules(column, values[rows], panel.take(rows), bool(is_integer))
        if process.season is not None and process.time_unit is not None:
            for period in process.season.periods.tolist():
                phase_count = round(period / process.time_unit)
                rules += _find_zero_phases(
                    column, values[rows], panel.take(rows), period, phase_count
                )
    return rules


def _find_step_rules(
    column: int, values: np.ndarray, panel: PanelIndex, is_integer: bool
) -> Iterator[SeriesRule]:
    """Yield the rules that the steps between consecutive observed `values` confirm."""
    steps = np.diff(values)[~panel.is_group_start[1:]]
    lags = np.diff(_get_times(panel))[~panel.is_group_start[1:]]
    if (change_count := np.count_nonzero(steps * lags)) < _MIN_SUPPORT:
        return
    rates = steps[lags > 0] / lags[lags > 0]
    median = np.median(rates)
    is_typical = np.abs(rates - median) <= _CALENDAR_TOLERANCE * abs(median)
    if median and is_typical.any():
        slope = np.average(rates[is_typical], weights=lags[lags > 0][is_typical])
        rule = LinearTimeRule(column, float(slope if is_integer else median), is_integer)
        is_confirmed = np.isclose(rule.compute_changes(lags), steps, rtol=1e-6, atol=0)
        if is_confirmed.mean() >= 1 - _MAX_VIOLATION_RATE:
            yield rule
            return
    for sign in 1, -1:
        # Rows with equal times have no order, so any difference between them is a violation.
        is_violation = (sign * steps < 0) | ((lags == 0) & (steps != 0))
        if is_violation.sum() <= _MAX_VIOLATION_RATE * change_count:
            yield MonotonicRule(column, sign)


def _find_zero_phases(
    column: int, values: np.ndarray, panel: PanelIndex, period: float, phase_count: int
) -> Iterator[SeriesRule]:
    """Yield a rule for the phases that hold only zeros, in all groups or in single ones."""
    times = _get_times(panel)
    rule = ZeroPhaseRule(column, period, float(times[0]), np.zeros(phase_count, bool))
    phases = rule.compute_phases(times)
    zero_mask = _select_zero_keys(phases, values, phase_count)
    rows = ~zero_mask[phases]
    group_phases = np.unique_inverse((panel.group_ids * phase_count + phases)[rows]).inverse_indices
    is_by_group = bool(_select_zero_keys(group_phases, values[rows], 1).any())
    if zero_mask.any() or is_by_group:
        yield rule._replace(zero_mask=zero_mask, is_by_group=is_by_group)


def _select_zero_keys(keys: np.ndarray, values: np.ndarray, min_length: int) -> np.ndarray:
    """Return the mask of the `keys` with only zeros, if it passes leave-one-out validation."""
    counts = np.bincount(keys, minlength=min_length)
    nonzero_counts = np.bincount(keys, values != 0, min_length)
    zero_mask = (counts >= _MIN_PHASE_COUNT) & (nonzero_counts == 0)
    support = counts[zero_mask].sum()
    # Without its only nonzero value, a key would have been declared zero.
    error_count = np.count_nonzero((counts > _MIN_PHASE_COUNT) & (nonzero_counts == 1))
    return zero_mask & (support >= _MIN_SUPPORT and error_count <= _MAX_VIOLATION_RATE * support)


def _get_times(panel: PanelIndex) -> np.ndarray:
    assert panel.keys.times is not None
    return panel.keys.times


def _find_neighbours(values: np.ndarray, panel: PanelIndex, is_causal: bool) -> np.ndarray:
    """Return each row's previous and next observed row that it may read, or -1."""
    has_time = ~np.isnan(_get_times(panel))
    neighbours = panel.find_neighbours(~np.isnan(values) & has_time)
    return np.where(has_time & [[True], [not is_causal]], neighbours, -1)
