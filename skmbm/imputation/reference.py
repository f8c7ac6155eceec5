"""Reference-based imputation (Carpenter, Roger and Kenward, 2013).

A table imputed under missing at random is a posterior draw of the missing values, so parameters
drawn from it complete a joint draw. Each imputed visit after dropout then gives a standardized
innovation, from which the visit is regenerated with the means that the strategy assumes and with
the covariance of the reference arm. Under a normal model this is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skmbm._runtime.warning import warn_caller
from skmbm.imputation.problem import ImputationProblem
from skmbm.imputation.shifts import SensitivityShift
from skmbm.numerics.statistics import scale_to_effective_sample_size

STRATEGIES = "jump_to_reference", "copy_reference", "copy_increments"
_COLLINEARITY_TOLERANCE = 1e-6  # Of an input's norm, for the part that earlier inputs leave.


class Reference(NamedTuple):
    """The arm column, the encoded value of its reference arm, and one of `STRATEGIES`."""

    column: int
    value: float
    strategy: str


class VisitRegressions(NamedTuple):
    """A multivariate normal model, as a regression of each visit on the earlier ones."""

    coefficients: np.ndarray  # (covariates, visits)
    lag_coefficients: np.ndarray  # (visits, visits), strictly upper triangular
    residual_stds: np.ndarray  # (visits,)

    @classmethod
    def sample_posterior(
        cls,
        covariates: np.ndarray,
        outcomes: np.ndarray,
        weights: np.ndarray,
        rng: np.random.Generator,
    ) -> VisitRegressions:
        """Draw under a flat prior, given complete (groups, visits) `outcomes`."""
        visit_count = outcomes.shape[1]
        weights = scale_to_effective_sample_size(weights)
        group_count = round(weights.sum())
        design = np.hstack([covariates, outcomes]) * np.sqrt(weights)[:, None]
        independent_columns = _find_independent_columns(design)
        coefficients = np.zeros((design.shape[1], visit_count))
        residual_stds = np.empty(visit_count)
        for visit, values in enumerate(design.T[-visit_count:]):
            inputs = independent_columns[independent_columns < covariates.shape[1] + visit]
            if (residual_dof := group_count - len(inputs)) < 2:
                raise ValueError(
                    f"In reference: {group_count} groups are too few for a regression on "
                    f"{len(inputs)} constant columns and earlier visits."
                )
            basis, triangle = np.linalg.qr(design[:, inputs])
            projections = values @ basis
            residual_norm = np.linalg.norm(values - basis @ projections)
            residual_stds[visit] = residual_norm / np.sqrt(rng.chisquare(residual_dof))
            projections += residual_stds[visit] * rng.standard_normal(len(inputs))
            coefficients[inputs, visit] = np.linalg.solve(triangle, projections)
        return cls(coefficients[:-visit_count], coefficients[-visit_count:], residual_stds)

    def predict_means(self, covariates: np.ndarray) -> np.ndarray:
        """Return the (groups, visits) marginal means."""
        identity = np.eye(len(self.residual_stds))
        return covariates @ self.coefficients @ np.linalg.inv(identity - self.lag_coefficients)

    def compute_innovations(self, deviations: np.ndarray) -> np.ndarray:
        """Standardize `deviations` from the means, each given those of the earlier visits."""
        residuals = deviations - deviations @ self.lag_coefficients
        return residuals / np.where(self.residual_stds > 0, self.residual_stds, np.inf)


def regenerate_visits(
    outcomes: np.ndarray,
    dropout_mask: np.ndarray,
    innovations: np.ndarray,
    arm_means: np.ndarray,
    reference_means: np.ndarray,
    reference_model: VisitRegressions,
    strategy: str,
) -> np.ndarray:
    """Return the (groups, visits) `outcomes` with `dropout_mask` redrawn under `strategy`."""
    means = reference_means
    if strategy == "copy_increments":
        is_last_visit = np.diff(dropout_mask, axis=1, append=True)
        means = means + ((arm_means - reference_means) * is_last_visit).sum(axis=1, keepdims=True)
    if strategy != "copy_reference":
        means = np.where(dropout_mask, means, arm_means)
    deviations = outcomes - means
    for visit, rows in enumerate(dropout_mask.T):
        deviations[rows, visit] = (
            deviations[rows] @ reference_model.lag_coefficients[:, visit]
            + reference_model.residual_stds[visit] * innovations[rows, visit]
        )
    return np.where(dropout_mask, means + deviations, outcomes)


@dataclass(frozen=True)
class ReferenceModel:
    """The state that the reference-based imputations of one table share.

    Attributes
    ----------
    reference : Reference
    row_indices : ndarray of shape (groups, visits)
    dropout_masks : dict
        For each outcome column, the (groups, visits) cells after the last observed one, outside
        the reference arm.
    covariate_columns : dict
        The number of categories of each modelled constant column; 0 if it is numeric.
    strata : ndarray of shape (groups,)
        Groups with different values share no parameter.
    weights : ndarray of shape (groups,)
    """

    reference: Reference
    row_indices: np.ndarray
    dropout_masks: dict[int, np.ndarray]
    covariate_columns: dict[int, int]
    strata: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_problem(
        cls,
        problem: ImputationProblem,
        reference: Reference,
        row_indices: np.ndarray,
        constant_columns: Sequence[int],
        row_strata: np.ndarray,
    ) -> ReferenceModel:
        """Find the outcomes of `problem` and their dropouts, and warn of unsupported ones."""
        first_rows = row_indices[:, 0]
        is_treated = problem.matrix[first_rows, reference.column] != reference.value
        dropout_masks = {}
        covariate_columns = {}
        unsupported_names = []
        for j, column in enumerate(problem.columns):
            if (variable := problem.variables.get(j)) is None or j == reference.column:
                continue
            if j in constant_columns:
                covariate_columns[j] = variable.n_categories
                continue
            values = problem.matrix[row_indices, j]
            dropout_mask = np.logical_and.accumulate(np.isnan(values)[:, ::-1], axis=1)[:, ::-1]
            dropout_mask &= is_treated[:, None]
            if not (dropout_mask & problem.missing_mask[row_indices, j]).any():
                continue
            is_binary = len(np.unique(values[~np.isnan(values)])) <= 2
            if variable.n_categories or is_binary or j in problem.missing_rates:
                unsupported_names.append(repr(column.name))
            else:
                dropout_masks[j] = dropout_mask
        if unsupported_names:
            message = (
                "reference needs numeric outcomes that apply at every visit. Columns "
                f"{', '.join(unsupported_names)} are categorical, binary or listed in applies"
            )
            if not dropout_masks:
                raise ValueError(f"{message}. Use shift for their sensitivity analysis.")
            warn_caller(f"{message}, so they stay missing at random.")
        strata = row_strata[first_rows]
        weights = problem.weights[row_indices].mean(axis=1)
        return cls(reference, row_indices, dropout_masks, covariate_columns, strata, weights)

    def sample_shifts(
        self, X_imputed: np.ndarray, rng: np.random.Generator
    ) -> dict[int, SensitivityShift]:
        """Return the shifts that convert `X_imputed` from missing at random to the strategy."""
        first_rows = X_imputed[self.row_indices[:, 0]]
        arms = first_rows[:, self.reference.column]
        is_reference = arms == self.reference.value
        # The arms precede the covariates, so that a covariate which encodes the arm is dropped.
        arm_indicators = arms[:, None] == np.unique(arms[~is_reference])
        covariates = self._build_covariates(first_rows)
        design = np.c_[np.ones(len(arms)), arm_indicators, covariates]
        reference_design = np.c_[np.ones(len(arms)), 0 * arm_indicators, covariates]
        stratum_masks = {stratum: self.strata == stratum for stratum in np.unique(self.strata)}
        shifts = {}
        for column, dropout_mask in self.dropout_masks.items():
            outcomes = X_imputed[self.row_indices, column]
            outcomes -= outcomes.mean()
            models = {
                stratum: VisitRegressions.sample_posterior(
                    design[rows], outcomes[rows], self.weights[rows], rng
                )
                for stratum, rows in stratum_masks.items()
            }
            amounts = np.zeros((len(X_imputed), 1))
            for stratum, model in models.items():
                rows = stratum_masks[stratum]
                # Strata are either the arms, or each contains the reference arm.
                reference_model = (
                    model if is_reference[rows].any() else models[self.reference.value]
                )
                arm_means = model.predict_means(design[rows])
                regenerated = regenerate_visits(
                    outcomes[rows],
                    dropout_mask[rows],
                    model.compute_innovations(outcomes[rows] - arm_means),
                    arm_means,
                    reference_model.predict_means(reference_design[rows]),
                    reference_model,
                    self.reference.strategy,
                )
                amounts[self.row_indices[rows], 0] = regenerated - outcomes[rows]
            shifts[column] = SensitivityShift(amounts)
        return shifts

    def _build_covariates(self, first_rows: np.ndarray) -> np.ndarray:
        blocks = [np.empty((len(first_rows), 0))]
        for column, category_count in self.covariate_columns.items():
            values = first_rows[:, [column]]
            blocks.append(
                values == np.unique(values)[1:]
                if category_count
                else np.nan_to_num(values - np.nanmean(values))
            )
        return np.hstack(blocks)


def _find_independent_columns(design: np.ndarray) -> np.ndarray:
    """Return the columns of `design` that are not linear combinations of earlier ones."""
    basis = np.empty((len(design), 0))
    indices = []
    for index, values in enumerate(design.T):
        residuals = values - basis @ (values @ basis)
        if (norm := np.linalg.norm(residuals)) > _COLLINEARITY_TOLERANCE * np.linalg.norm(values):
            basis = np.c_[basis, residuals / norm]
            indices.append(index)
    return np.array(indices)
