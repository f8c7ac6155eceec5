"""Group and time effects for a chain of imputations.

Before the chain updates a column, it receives a posterior draw of the column's mixed model:
each row's fixed effects, plus its group's random intercept, random slopes and temporal
components. Rows are conditionally independent given that draw.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from skmbm._runtime.parallel import Workers
from skmbm.groups.chain_features import ChainFeatures, ImputedColumn, list_imputed_columns
from skmbm.groups.circular_process import CircularProcess
from skmbm.groups.context import GroupContext, UnivariateProcesses
from skmbm.groups.design import BASIC_TERM_KIND_COUNT
from skmbm.groups.fitting import fit_regressions
from skmbm.groups.intercept_model import GROUPS_PER_MEAN
from skmbm.groups.level_effects import LevelCodes, LevelEffects, LevelModels
from skmbm.groups.likelihood import ProcessPrior, build_process_posterior, refit_process
from skmbm.groups.mixed_regression import MixedRegression
from skmbm.groups.model import GroupedModel
from skmbm.groups.panel_index import MIN_GROUP_COUNT, PanelIndex, sort_panel
from skmbm.groups.schedule import build_visit_indicators
from skmbm.groups.slope_likelihood import (
    SlopeLikelihood,
    apply_slope_likelihoods,
    find_slope_index,
    link_slopes,
)
from skmbm.groups.state_space import ObservedSeries
from skmbm.groups.training import MAX_ROW_COUNT, SEGMENT_LENGTH
from skmbm.table.standardization import Standardizer

_PROCESS_ROW_COUNT = 4000
_PROCESS_UPDATE_INTERVAL = 4  # Column updates per draw of the variances, which change slowly.
_COEFFICIENT_UPDATE_INTERVAL = 2  # Their generalized least squares dominates the cost.
_MAX_BASIC_TERM_PRECISION = 4.0  # So that effects that an analysis estimates are not shrunk to 0.
# The rough component is confounded with noise. A narrow prior keeps their split stable, because the
# chain's conditional samples the noise at a scale that it estimates once.
_NOISE_PRIOR_STD = 0.1
_SLOPE_MIXING_SWEEP_COUNT = 2
_REFIT_ITERATION_COUNT = 2


@dataclass(frozen=True)
class EffectModels:
    """State common to all chains on one table. Column indices refer to the active columns.

    Attributes
    ----------
    standardizer : Standardizer
    order, inverse_order : ndarray
        The permutation that sorts the table's rows as in `panel`, and its inverse.
    panel : PanelIndex
    missing_mask : ndarray of bool, of shape (rows, columns)
    features : ndarray of shape (rows, dimensions)
        Of the sorted, incomplete table.
    imputed_columns : list of ImputedColumn
    univariate_models : UnivariateProcesses
    regressions : dict
    circular_processes : dict
        They replace the regressions of the circular columns whose series cross their cut.
    slope_response_columns : dict
        Maps an input column to the columns that have a random slope on it.
    level_models : LevelModels
        Of the constant columns, and of the others if there are several levels. Level 0 is `panel`.
    fit_rows : ndarray
        Indices of the rows used to sample coefficients.
    size_terms : ndarray of shape (rows, terms)
    visit_indicators : ndarray of shape (rows, visits)
    constant_dimensions : ndarray
        The dimensions of the constant columns.
    """

    standardizer: Standardizer
    order: np.ndarray
    inverse_order: np.ndarray
    panel: PanelIndex
    missing_mask: np.ndarray
    features: np.ndarray
    imputed_columns: list[ImputedColumn]
    univariate_models: UnivariateProcesses
    regressions: dict[int, MixedRegression]
    circular_processes: dict[int, CircularProcess]
    slope_response_columns: dict[int, list[int]]
    level_models: LevelModels
    fit_rows: np.ndarray
    size_terms: np.ndarray
    visit_indicators: np.ndarray
    constant_dimensions: np.ndarray

    @classmethod
    def from_model(
        cls,
        model: GroupedModel,
        matrix: np.ndarray,
        groups: np.ndarray,
        other_levels: Sequence[LevelCodes],
        workers: Workers,
    ) -> EffectModels:
        """Build for an encoded `matrix`, whose `groups` are negative in added training groups."""
        standardizer = model.table_model.standardizer
        training_data = model.training_data
        univariate_models = model.univariate_models
        regressions = model.regressions
        indicators = model.univariate_models.indicators
        if not training_data.has_group_correlation:  # Weak correlation can still bias an analysis.
            univariate_models, regressions = fit_regressions(
                model.table_model, training_data, True, (), workers
            )
        active_columns = standardizer.active_columns
        is_constant = np.isin(active_columns, training_data.constant_columns)
        order, panel = sort_panel(matrix, groups, training_data.time_column)
        regressions, slope_response_columns = link_slopes(
            regressions, indicators.column_of_dimension, len(panel) / len(panel.group_starts)
        )
        rows = standardizer.transform_query_rows(matrix[order])
        missing_mask = np.isnan(rows)
        features = univariate_models.expand_rows(rows)
        levels = [LevelCodes(panel.group_ids, np.flatnonzero(is_constant))]
        levels += [
            LevelCodes(labels[order], np.flatnonzero(np.isin(active_columns, columns)))
            for labels, columns in other_levels
        ]
        is_sampled = missing_mask.any(axis=0) & ~missing_mask.all(axis=0)
        is_sampled[[y for columns in slope_response_columns.values() for y in columns]] = True
        level_models = LevelModels.from_features(
            features,
            indicators.column_of_dimension,
            levels,
            np.flatnonzero(is_sampled & (is_constant | bool(other_levels))).tolist(),
        )
        fit_rows = panel.sample_rows(MAX_ROW_COUNT, SEGMENT_LENGTH, 0)
        # If training groups were added, the table's groups may be partial, so their sizes are
        # uninformative.
        sizes = _build_size_terms(panel) if groups.min() >= 0 else np.empty((len(order), 0))
        inverse_order = order.argsort()
        models = cls(
            standardizer,
            order,
            inverse_order,
            panel,
            missing_mask,
            features,
            list_imputed_columns(matrix, order, standardizer, univariate_models),
            univariate_models,
            regressions,
            {
                j: p
                for j, p in model.circular_processes.items()
                if p.is_cut_crossed(rows[:, j], panel)
            },
            slope_response_columns,
            level_models,
            fit_rows,
            sizes,
            build_visit_indicators(panel),
            np.flatnonzero(is_constant[indicators.column_of_dimension]),
        )
        if not (models.visit_indicators.size or other_levels):
            return models
        # The fitted variances include what the visit terms and the other levels explain.
        columns = [column for column in regressions if is_sampled[column]]
        return replace(models, regressions=GroupEffects(models).refit_processes(columns))


class GroupEffects:
    """One chain's group context. Methods take completed encoded tables and table columns."""

    def __init__(self, models: EffectModels) -> None:
        self.models = models
        self._active_indices = {
            column: active_index
            for active_index, column in enumerate(models.standardizer.active_columns.tolist())
        }
        self._processes = {
            active_index: regression.process
            for active_index, regression in models.regressions.items()
        }
        self._level_effects = LevelEffects(models.level_models)
        # If columns are imputed from each other, the first updates see only the initial draws.
        missing_mask = models.missing_mask
        has_burn_in = (missing_mask.any(axis=0) & ~missing_mask.all(axis=0)).sum() > 1
        self._process_phase = _COEFFICIENT_UPDATE_INTERVAL if has_burn_in else 0
        self._coefficients: dict[int, np.ndarray] = {}
        self._offsets: dict[int, np.ndarray] = {}
        self._n_updates = dict.fromkeys(models.regressions, 0)
        self._features = ChainFeatures(models.features, models.imputed_columns)
        self._expected = np.zeros(models.features.shape)
        self._stale_columns = set(models.regressions)  # Their `_expected` values are out of date.

    @property
    def min_mixing_sweep_count(self) -> int:
        """The minimum sweep count for mixing, as slopes are sampled given imputed inputs."""
        return _SLOPE_MIXING_SWEEP_COUNT * bool(
            self.models.missing_mask[:, list(self.models.slope_response_columns)].any()
        )

    def get_representative_rows(self, column: int) -> np.ndarray | None:
        """Return the first row of each row's group if `column` is constant, else None."""
        models = self.models
        rows = self._level_effects.get_representative_rows(self._active_indices.get(column, -1))
        return None if rows is None else models.order[rows[models.inverse_order]]

    def sample_features(
        self, matrix: np.ndarray, column: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the (rows, inputs) auxiliary features for the conditional of `column`."""
        models = self.models
        active_index = self._active_indices.get(column, -1)
        self._stale_columns.update(self._features.update_features(matrix))
        features = self._features.features
        if active_index in models.level_models.representative_rows:
            level_features = self._level_effects.sample_features(features, active_index, rng)
            return level_features[models.inverse_order]
        if active_index not in models.regressions:
            return np.empty((len(matrix), 0))
        dimensions = models.univariate_models.get_dimensions(active_index)
        if circular := models.circular_processes.get(active_index):
            values = models.features[:, dimensions.start]
            return circular.sample_directions(values, models.panel, rng)[models.inverse_order, None]
        likelihoods = [
            self._sample_slope_likelihood(features, y, active_index, rng)
            for y in models.slope_response_columns.get(active_index, [])
        ]
        features = features.copy()
        features[:, dimensions] = models.features[:, dimensions]  # Without the imputed values.
        update_index = self._n_updates[active_index]
        self._n_updates[active_index] += 1
        fixed_effects, series = self._build_fixed_effects(
            features, active_index, rng, update_index % _COEFFICIENT_UPDATE_INTERVAL == 0
        )
        residuals = features[:, dimensions] - fixed_effects
        if update_index % _PROCESS_UPDATE_INTERVAL == self._process_phase and series.observed.any():
            self._sample_process(series, residuals, active_index, rng)
        system = self._processes[active_index].build_state_space(series)
        means = fixed_effects + system.sample_signal(residuals, rng)
        if likelihoods:
            means[:, 0] = apply_slope_likelihoods(
                means[:, 0],
                system.noise_variances.min(),
                features[:, dimensions.start],
                likelihoods,
                rng,
            )
        return models.univariate_models.inverse_transform(active_index, means)[models.inverse_order]

    def refit_processes(self, columns: list[int]) -> dict[int, MixedRegression]:
        """Return the regressions, with the variances of `columns` refitted on the table."""
        rng = np.random.default_rng(0)
        features = self.models.features
        regressions = dict(self.models.regressions)
        for index in columns:
            regression = regressions[index]
            for _ in range(_REFIT_ITERATION_COUNT):
                fixed_effects, series = self._build_fixed_effects(features, index, rng, True)
                residuals = features[:, regression.target_dimensions] - fixed_effects
                self._processes[index] = refit_process(self._processes[index], series, residuals)
            regressions[index] = replace(regression, process=self._processes[index])
        return regressions

    def _sample_slope_likelihood(
        self,
        features: np.ndarray,
        response_column: int,
        active_index: int,
        rng: np.random.Generator,
    ) -> SlopeLikelihood:
        """Sample the likelihood that the slopes of `response_column` give `active_index`."""
        regression = self.models.regressions[response_column]
        dimension = self.models.univariate_models.get_dimensions(active_index).start
        # An incomplete response's parameters are sampled in its own updates.
        is_complete = not self.models.missing_mask[:, response_column].any()
        update_index = self._n_updates[response_column]
        self._n_updates[response_column] += is_complete
        redraw = is_complete and update_index % _COEFFICIENT_UPDATE_INTERVAL == 0
        fixed_effects, series = self._build_fixed_effects(features, response_column, rng, redraw)
        slope_index = find_slope_index(regression, dimension)
        fixed_slope = self._coefficients[response_column][
            0, regression.design.get_linear_term_index(regression.slope_indices[slope_index])
        ]
        residuals = features[:, regression.target_dimensions[0]] - fixed_effects[:, 0]
        if is_complete and update_index % _PROCESS_UPDATE_INTERVAL == 0:
            self._sample_process(series, residuals[:, None], response_column, rng)
        return SlopeLikelihood.sample_posterior(
            self._processes[response_column], series, residuals, slope_index, fixed_slope, rng
        )

    def _update_expected_values(self, features: np.ndarray, active_index: int) -> None:
        """Recompute the expected values of the inputs of `active_index` that have changed."""
        univariate_models = self.models.univariate_models
        inputs = self.models.regressions[active_index].design.inputs
        input_columns = univariate_models.indicators.column_of_dimension[inputs].tolist()
        for column in self._stale_columns.intersection(input_columns):
            dimensions = univariate_models.get_dimensions(column)
            self._expected[:, dimensions] = univariate_models.predict_column(
                column, features[:, dimensions], self.models.panel
            ).means
            self._stale_columns.remove(column)

    def _build_extra_terms(self, features: np.ndarray, regression: MixedRegression) -> np.ndarray:
        """Return the size terms, and each visit's own mean and slopes on the constant columns."""
        if not (indicators := self.models.visit_indicators).size:
            return self.models.size_terms
        covariates = regression.design.covariates
        covariates = covariates[np.isin(covariates, self.models.constant_dimensions)]
        max_count = len(self.models.panel.group_starts) // GROUPS_PER_MEAN
        factors = np.c_[np.ones(len(features)), np.nan_to_num(features[:, covariates[:max_count]])]
        visit_terms = (indicators[:, :, None] * factors[:, None]).reshape(len(features), -1)
        return np.hstack([self.models.size_terms, visit_terms])

    def _build_fixed_effects(
        self,
        features: np.ndarray,
        active_index: int,
        rng: np.random.Generator,
        redraw: bool,
    ) -> tuple[np.ndarray, ObservedSeries]:
        """Return the fixed effects plus those of the other levels, and the residual series.

        If `redraw` is True, the coefficients and the other levels' effects are sampled first.
        """
        self._update_expected_values(features, active_index)
        group_context = GroupContext(self.models.panel, features, self._expected)
        regression = self.models.regressions[active_index]
        extra_terms = self._build_extra_terms(features, regression)
        if redraw or active_index not in self._coefficients:
            offsets = self._level_effects.sample_offsets(features, active_index, rng)
            self._offsets[active_index] = offsets
            fixed_effects, series = self._sample_coefficients(
                group_context, extra_terms, active_index, rng
            )
            if len(fixed_effects) == len(features):
                return fixed_effects + offsets, series
        coefficients = self._coefficients[active_index]
        term_count = coefficients.shape[1] - extra_terms.shape[1]
        fixed_effects, series = regression.compute_fixed_effects(
            group_context, coefficients[:, :term_count]
        )
        fixed_effects += extra_terms @ coefficients[:, term_count:].T
        return fixed_effects + self._offsets[active_index], series

    def _sample_coefficients(
        self,
        group_context: GroupContext,
        extra_terms: np.ndarray,
        active_index: int,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, ObservedSeries]:
        """Sample the coefficients from `fit_rows`; return those rows' fixed effects and series."""
        fit_rows = self.models.fit_rows
        regression = self.models.regressions[active_index]
        offsets = self._offsets[active_index]
        if len(fit_rows) < len(group_context.panel):
            group_context = group_context.take(fit_rows)
            extra_terms = extra_terms[fit_rows]
            offsets = offsets[fit_rows]
        terms = regression.design.build_terms(group_context, slice(None), extra_terms)
        values = group_context.features[:, regression.target_dimensions] - offsets
        slope_inputs = terms.slope_candidates[:, regression.slope_indices]
        series = ObservedSeries(
            group_context.panel, ~np.isnan(values[:, 0]), slope_inputs, terms.imputation_variance
        )
        precisions = np.full(len(terms.kinds), _MAX_BASIC_TERM_PRECISION)
        precisions[: len(regression.precisions)] = regression.precisions
        is_basic = terms.kinds < BASIC_TERM_KIND_COUNT
        precisions[is_basic] = np.minimum(precisions[is_basic], _MAX_BASIC_TERM_PRECISION)
        system = self._processes[active_index].build_state_space(series)
        coefficients = system.build_normal_equations(terms.values, values).sample(precisions, rng)
        self._coefficients[active_index] = coefficients.T
        return terms.values @ coefficients, series

    def _sample_process(
        self,
        series: ObservedSeries,
        residuals: np.ndarray,
        active_index: int,
        rng: np.random.Generator,
    ) -> None:
        """Sample the variances of column `active_index`, given its fixed effects' `residuals`."""
        fitted_process = self.models.regressions[active_index].process
        prior = ProcessPrior.from_variance(fitted_process, float(np.nanmean(residuals**2)) + 1e-9)
        if fitted_process.time_unit is not None:
            prior.means[0] = fitted_process.parameters[0]
            prior.stds[0] = _NOISE_PRIOR_STD
        posterior = build_process_posterior(
            fitted_process, series, residuals, prior, _PROCESS_ROW_COUNT
        )
        self._processes[active_index] = posterior.sample_process(rng)


def _build_size_terms(panel: PanelIndex) -> np.ndarray:
    """Return each row's standardized log group size, and its interaction with time if any.

    Group size is often informative: patients who decline fast have few visits.
    """
    sizes = np.log(np.bincount(panel.group_ids))
    times = panel.keys.times
    if len(sizes) < MIN_GROUP_COUNT or not np.ptp(sizes):
        return np.empty((len(panel), 0))
    terms = ((sizes - sizes.mean()) / sizes.std())[panel.group_ids, None]
    if times is None or np.isnan(times).all() or not (time_std := np.nanstd(times)):
        return terms
    return np.hstack(
        [terms, terms * np.nan_to_num((times - np.nanmean(times)) / time_std)[:, None]]
    )
