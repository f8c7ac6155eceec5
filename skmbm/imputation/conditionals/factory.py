"""Construction of each update's conditional: its family, training rows, inputs and terms."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from skmbm.imputation.conditionals.base import ColumnSampler, ConditionalSpec
from skmbm.imputation.conditionals.estimator import EstimatorSampler
from skmbm.imputation.conditionals.normal import NormalSampler
from skmbm.imputation.conditionals.search import TermSearch
from skmbm.imputation.conditionals.terms import TermFamily, build_candidate_terms
from skmbm.imputation.conditionals.tilted import TiltSampler
from skmbm.imputation.constraints.update import ConstrainedUpdate
from skmbm.imputation.features.auxiliary import AuxiliaryFeatures
from skmbm.imputation.features.basis import ChainState, FeatureKind
from skmbm.imputation.features.contrasts import Contrasts
from skmbm.imputation.features.neighbour_residuals import NeighbourResiduals
from skmbm.imputation.grids import NumericGrid
from skmbm.imputation.outcomes.regression import OutcomeRegression
from skmbm.imputation.problem import ImputationProblem
from skmbm.imputation.regression import fit_forward_selection
from skmbm.models.blanket.config import ConditionalConfig
from skmbm.rules import LinearIdentity

_MAX_LOG_ODDS = 2.5  # Maximum deviation of a row's log weight from the mean.
_MIN_ROWS_PER_INPUT = 2.5  # With fewer, a regression needs the shrinkage of a tilt.


@dataclass(frozen=True)
class ConditionalFactory:
    """Creates conditionals from the pilot chain's current `state`.

    Attributes
    ----------
    problem : ImputationProblem
    state : ChainState
    observed_mask : boolean ndarray of shape (rows, columns)
        The training values.
    auxiliary_features : AuxiliaryFeatures
    regressions : sequence of OutcomeRegression
        The models with which the conditionals must be compatible. Each is a child of the columns
        that its terms read, and the other columns have those terms as auxiliary features.
    rng : Generator
    """

    problem: ImputationProblem
    state: ChainState
    observed_mask: np.ndarray
    auxiliary_features: AuxiliaryFeatures
    regressions: Sequence[OutcomeRegression]
    rng: np.random.Generator

    def create_sampler(self, update: ConstrainedUpdate) -> ColumnSampler:
        """Return the initial conditional of `update`, in its column's family."""
        column, _, excluded_columns, inverse_rule = update.plan
        self.auxiliary_features.refresh_features(self.state, column, self.rng)
        spec = self._build_spec(update)
        variable = self.problem.variables[column]
        is_group_level = update.representative_rows is not None
        children = () if inverse_rule or is_group_level else self._find_children(update)
        if inverse_rule or is_group_level or variable.family in ("auto", "mixture"):
            return self._create_tilt_sampler(spec, children)
        if variable.family == "linear":
            children = tuple(child for child in children if child.model.is_declared)
            if variable.n_categories:
                return self._create_tilt_sampler(spec, children)
            return self._create_normal_sampler(spec, children, has_skew=False)
        active = self.problem.table_model.active_columns
        inputs = variable.input_mask[active] & ~np.isin(active, [column, *excluded_columns])
        column_config = ConditionalConfig(
            int(active.searchsorted(column)), variable.family, np.flatnonzero(inputs)
        )
        return EstimatorSampler(spec, self.problem.table_model, column_config)

    def create_normal_candidate(self, sampler: TiltSampler) -> NormalSampler | None:
        """Return a normal sampler to test in place of the tilt `sampler`, or None."""
        spec = sampler.spec
        grid = self.state.basis.grids[spec.column]
        min_row_count = _MIN_ROWS_PER_INPUT * len(
            self.state.basis.get_score_indices(spec.input_mask)
        )
        is_continuous = isinstance(grid, NumericGrid) and np.isnan(grid.atom) and grid.is_coarse
        if isinstance(grid, NumericGrid) and self.state.is_group_level(spec.column):
            # Few groups have a bin each, and a tilt of so few values is too narrow.
            counts = np.unique_counts(self.state.values[spec.column, spec.rows]).counts
            is_continuous |= counts.max() ** 2 <= len(spec.rows)
        if not is_continuous or spec.get_restriction or len(spec.rows) < min_row_count:
            return None
        # A detected model of events has no test of fit, so a tilt must be free to correct it.
        if any(not c.model.is_declared and c.model.family != "linear" for c in sampler.children):
            return None
        has_skew = bool(sampler.children) and self.problem.variables[spec.column].family != "linear"
        return self._create_normal_sampler(spec, sampler.children, has_skew)

    def create_term_search(self, sampler: TiltSampler) -> TermSearch:
        """Return a search over the terms that the column's family allows."""
        basis = self.state.basis
        column = sampler.spec.column
        rows = sampler.spec.rows
        input_mask = sampler.spec.input_mask
        grid = sampler.tilt.grid
        candidates = build_candidate_terms(basis, grid, input_mask)
        if self.problem.variables[column].family == "linear":
            candidates = candidates.take(candidates.families <= TermFamily.MAIN)
            return TermSearch(grid, candidates, np.empty(0, np.intp), len(rows))
        return TermSearch(grid, candidates, basis.get_score_indices(input_mask), len(rows))

    def reweight_by_missingness_odds(
        self, spec: ConditionalSpec, nonlinearity_score: float
    ) -> ConditionalSpec:
        """Weight the observed rows by their odds of missingness, to match the missing rows.

        A misspecified conditional then still reproduces the moments of the missing values.
        """
        problem = self.problem
        column = spec.column
        missing_rows = np.flatnonzero(
            problem.missing_mask[:, column] & (problem.weights > 0) & ~self.observed_mask[:, column]
        )
        feature_indices = self.state.basis.get_score_indices(spec.input_mask)
        rows = np.r_[spec.rows, missing_rows]
        feature_indices = feature_indices[
            self.state.basis.kinds[feature_indices] != FeatureKind.AUXILIARY
        ]
        if not (nonlinearity_score and len(missing_rows) and len(feature_indices)):
            return spec
        missing = 1.0 * (np.arange(len(rows)) >= len(spec.rows))
        inputs = self.state.features[feature_indices].take(rows, axis=1)
        residuals = fit_forward_selection(inputs, missing, problem.weights[rows])[-1]
        # The log odds of linear discriminant analysis are those of this regression, rescaled.
        log_odds = -residuals[: len(spec.rows)] / max(residuals.var(), 1e-3)
        log_odds = np.clip(log_odds - log_odds.mean(), -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        return spec.reweight(np.exp(nonlinearity_score * log_odds))

    def get_provider_mask(self, column: int, provider_type: type) -> np.ndarray:
        """Return the mask of the features that a `provider_type` computes for `column`."""
        return self.auxiliary_features.select_features(
            self.state, column, lambda provider: isinstance(provider, provider_type)
        )

    def _create_tilt_sampler(
        self, spec: ConditionalSpec, children: tuple[OutcomeRegression, ...]
    ) -> TiltSampler:
        """Create a tilt. It reads the children's responses, except those of declared models."""
        sampler = TiltSampler.from_spec(self.state, spec, children)
        # Without the response, bins of residuals would be wider than the likelihood. A model of
        # single rows lacks the group effects, which the tilt then corrects for.
        if not sampler.transform.is_identity or self.state.context is not None:
            return sampler
        responses = [j for c in children if c.model.is_declared for j in c.model.response_columns]
        return (
            replace(sampler, spec=self._exclude_inputs(spec, responses)) if responses else sampler
        )

    def _exclude_inputs(self, spec: ConditionalSpec, columns: Collection[int]) -> ConditionalSpec:
        input_mask = spec.input_mask & ~np.isin(self.state.basis.column_of_feature, list(columns))
        input_mask &= ~self.auxiliary_features.select_features(
            self.state, spec.column, lambda provider: not provider.is_usable(columns)
        )
        return spec._replace(input_mask=input_mask)

    def _create_normal_sampler(
        self, spec: ConditionalSpec, children: tuple[OutcomeRegression, ...], has_skew: bool
    ) -> NormalSampler:
        """Create a normal regression, without contrasts, which would be collinear."""
        spec = self._exclude_inputs(spec, [j for c in children for j in c.model.response_columns])
        input_mask = spec.input_mask & ~self.get_provider_mask(spec.column, Contrasts)
        basis = self.state.basis
        declared_columns = [
            j
            for regression in self.regressions
            if regression.model.is_declared
            for j in regression.term_columns | regression.model.response_columns
        ]
        shrinkable_mask = (basis.kinds != FeatureKind.AUXILIARY) & ~np.isin(
            basis.column_of_feature, declared_columns
        )
        # Over a trial's visits, many small slopes on the arm add up to its effect.
        shrinkable_mask &= self.problem.source_columns is None
        spec = spec._replace(input_mask=input_mask)
        return NormalSampler.from_spec(
            self.state, spec, children, shrinkable_mask, has_skew, self.rng
        )

    def _build_spec(self, update: ConstrainedUpdate) -> ConditionalSpec:
        basis = self.state.basis
        column, dependent_columns, excluded_columns, _ = update.plan
        variable = self.problem.variables[column]
        rows = np.flatnonzero(self.observed_mask[:, column])
        weights = self.problem.weights[rows]
        inputs = variable.input_mask.copy()
        inputs[[column, *excluded_columns]] = False
        if update.representative_rows is not None:
            inputs[:] = False
            rows = rows[update.representative_rows[rows] == rows]
            weights = np.ones(len(rows))
        input_mask = (basis.kinds != FeatureKind.AUXILIARY) & inputs[basis.column_of_feature]
        input_mask[0] = False
        input_mask |= self.auxiliary_features.select_features(
            self.state, column, lambda provider: provider.is_usable(excluded_columns)
        )
        for regression in self.regressions:
            # The regression models these columns' nonlinearity, which must not count twice.
            modelled_columns = regression.model.response_columns | regression.term_columns
            if not modelled_columns.isdisjoint(update.updated_columns):
                input_mask &= ~self.get_provider_mask(column, NeighbourResiduals)
        return ConditionalSpec(
            column,
            variable.limits,
            rows,
            weights,
            input_mask,
            update.get_restriction if update.is_restricted else None,
            is_summand=not variable.n_categories
            and any(isinstance(rule, LinearIdentity) for _, rule in dependent_columns),
        )

    def _find_children(self, update: ConstrainedUpdate) -> tuple[OutcomeRegression, ...]:
        """Return the regressions whose terms `update` changes, and whose columns it may read."""
        column, dependent_columns, excluded_columns, _ = update.plan
        input_mask = self.problem.variables[column].input_mask
        updated_columns = set(update.updated_columns)
        unreadable_columns = excluded_columns | {
            j for j in self.problem.variables if not input_mask[j]
        }
        return tuple(
            replace(regression, dependent_columns=dependent_columns)
            for regression in self.regressions
            if regression.term_columns & updated_columns
            and not regression.model.response_columns & (unreadable_columns | updated_columns)
            and regression.input_columns & unreadable_columns <= updated_columns
        )
