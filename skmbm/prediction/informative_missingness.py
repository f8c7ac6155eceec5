"""Informative missingness: dependence of the target on which inputs are missing.

Sampling the missing values would discard this information.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import log_expit
from scipy.stats import chi2
from sklearn.linear_model import LogisticRegression

from skmbm.models.indicators import IndicatorEncoder, fit_indicators
from skmbm.numerics.linear import invert_regularized
from skmbm.table.layout import Layout

_SIGNIFICANCE_LEVEL = 5e-4  # False positive rate per column under MCAR.
MIN_CELL_COUNT = 5  # Of both missing and observed cells.
_RIDGE_PENALTY = 0.01  # In rows. It only keeps collinear systems solvable.
_SQUARE_CLIP_LIMIT = 3.0  # In standard deviations; bounds the leverage of one row.


def detect_informative_missingness(
    missing_mask: np.ndarray, y: np.ndarray, n_labels: int, weights: np.ndarray
) -> np.ndarray:
    """Test whether each column of `missing_mask` shifts the mean or label rates of `y`."""
    total = weights.sum()
    counts = weights @ missing_mask
    offsets = weights[:, None] * (missing_mask - counts / total)
    if n_labels:
        one_hot = _encode_one_hot(y, n_labels).T
        class_weights = one_hot @ weights
        statistic = ((one_hot @ offsets) ** 2 / np.maximum(class_weights, 1e-9)[:, None]).sum(
            axis=0
        )
        degrees_of_freedom = max(np.count_nonzero(class_weights) - 1, 1)
    else:
        variance = np.cov(y, aweights=weights, ddof=0) + 1e-300
        statistic = (y @ offsets) ** 2 / (total * variance)
        degrees_of_freedom = 1
    critical_value = (
        counts * (total - counts) / total**2 * chi2.isf(_SIGNIFICANCE_LEVEL, degrees_of_freedom)
    )
    return (statistic > critical_value) & (np.minimum(counts, total - counts) >= MIN_CELL_COUNT)


def estimate_missingness_shifts(
    covariates: np.ndarray, missing_mask: np.ndarray, residuals: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return each column's missingness effect on `residuals`, adjusted for `covariates`."""
    # Forward selection: of columns that are missing together, the first gets the shift.
    columns: list[int] = []
    shifts = np.zeros(missing_mask.shape[1])
    for column in np.flatnonzero(missing_mask.any(axis=0)).tolist():
        candidate_columns = [*columns, column]
        design = np.c_[missing_mask[:, candidate_columns], covariates, np.ones(len(missing_mask))]
        weighted = design * weights[:, None]
        inverse = invert_regularized(weighted.T @ design, _RIDGE_PENALTY)
        slopes = inverse @ (weighted.T @ residuals)
        # Sandwich variance, since rows with missing values may be noisier.
        score_contributions = weighted @ inverse[len(columns)] * (residuals - design @ slopes)
        variance = (
            score_contributions
            @ score_contributions
            * len(missing_mask)
            / max(len(missing_mask) - design.shape[1], 1)
        )
        if slopes[len(columns)] ** 2 > chi2.isf(_SIGNIFICANCE_LEVEL, 1) * variance:
            columns = candidate_columns
            shifts[candidate_columns] = slopes[: len(candidate_columns)]
    return shifts


class MissingnessLikelihood(NamedTuple):
    """P(column is missing | class, covariates, missingness of the earlier columns).

    By Bayes' rule it conditions class probabilities on the missingness pattern.
    """

    columns: np.ndarray
    class_coefficients: np.ndarray  # (columns, classes); log odds of a missing value
    covariate_coefficients: np.ndarray  # (columns, covariates + columns)

    @classmethod
    def fit(
        cls,
        covariates: np.ndarray,
        missing_mask: np.ndarray,
        y: np.ndarray,
        n_labels: int,
        weights: np.ndarray,
    ) -> MissingnessLikelihood:
        """Fit the columns whose missingness depends significantly on the class `y`."""
        columns: list[int] = []
        class_coefficients = []
        covariate_coefficients = []
        one_hot = _encode_one_hot(y, n_labels)
        for column in np.flatnonzero(missing_mask.any(axis=0)).tolist():
            design = sparse.csr_array(np.c_[covariates, missing_mask[:, columns], 0 * y])
            is_missing = missing_mask[:, column]
            _, null_loss = _fit_logistic_regression(design, is_missing, weights)
            full_model, full_loss = _fit_logistic_regression(
                sparse.hstack([one_hot, design], "csr"), is_missing, weights
            )
            if 2 * (null_loss - full_loss) > chi2.isf(_SIGNIFICANCE_LEVEL, n_labels - 1):
                columns.append(column)
                class_coefficients.append(full_model.coef_[0, :n_labels] + full_model.intercept_)
                covariate_coefficients.append(full_model.coef_[0, n_labels:-1])
        padded = np.zeros((len(columns), covariates.shape[1] + len(columns)))
        for row, terms in zip(padded, covariate_coefficients, strict=True):
            row[: len(terms)] = terms
        return cls(
            np.array(columns, np.intp), np.reshape(class_coefficients, (-1, n_labels)), padded
        )

    def update_proba(
        self,
        probabilities: np.ndarray,
        covariates: np.ndarray,
        missing_mask: np.ndarray,
        outage_mask: np.ndarray,
    ) -> np.ndarray:
        """Condition (rows, classes) `probabilities` on `missing_mask`, except in `outage_mask`."""
        is_missing = (missing_mask & ~outage_mask)[:, self.columns]
        design = np.ascontiguousarray(np.c_[covariates, is_missing])
        log_likelihoods = np.zeros(probabilities.shape)
        for k, column in enumerate(self.columns):
            log_odds = (design * self.covariate_coefficients[k]).sum(axis=1, keepdims=True)
            log_odds = log_odds + self.class_coefficients[k]
            terms = log_expit(np.where(is_missing[:, [k]], log_odds, -log_odds))
            log_likelihoods += np.where(outage_mask[:, [column]], 0, terms)
        probabilities = probabilities * np.exp(
            np.maximum(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True), -50)
        )
        return probabilities / probabilities.sum(axis=1, keepdims=True)


class MissingnessCovariates(NamedTuple):
    """Inputs that may confound missingness and target, with squares of the numeric ones."""

    indicators: IndicatorEncoder
    feature_indices: np.ndarray  # the selected features of `indicators`

    @classmethod
    def fit(cls, rows: np.ndarray, layout: Layout, columns: np.ndarray) -> MissingnessCovariates:
        """Fit the expansion of `columns` of the standardized `rows`."""
        indicators = fit_indicators(rows, layout)
        return cls(indicators, np.flatnonzero(np.isin(indicators.column_of_dimension, columns)))

    def transform(self, rows: np.ndarray) -> np.ndarray:
        """Return (rows, features) covariates, with 0 for a missing value."""
        regressors = np.nan_to_num(self.indicators.expand_rows(rows)[:, self.feature_indices])
        numeric_features = regressors[:, self.indicators.numeric_mask[self.feature_indices]]
        return np.c_[regressors, np.minimum(numeric_features**2, _SQUARE_CLIP_LIMIT**2) / 2]


def _encode_one_hot(codes: np.ndarray, n_labels: int) -> sparse.csr_array:
    entries = np.ones(len(codes)), (np.arange(len(codes)), codes.astype(np.intp))
    return sparse.csr_array(entries, (len(codes), n_labels))


def _fit_logistic_regression(
    regressors: sparse.csr_array, is_missing: np.ndarray, weights: np.ndarray
) -> tuple[LogisticRegression, float]:
    """Return the fitted model and its negative log likelihood."""
    model = LogisticRegression(alpha=0.1, solver="newton-cg").fit(regressors, is_missing, weights)
    log_odds = model.decision_function(regressors)
    return model, float(-weights @ log_expit(np.where(is_missing, log_odds, -log_odds)))
