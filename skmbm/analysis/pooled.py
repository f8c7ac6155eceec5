"""The result of pooling, and the tables and tests that follow from it."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from skmbm._runtime.validation import check_number
from skmbm.analysis.adapters.base import TermNames
from skmbm.analysis.contrasts import build_contrast_matrix
from skmbm.analysis.rubin import WaldTest, compute_barnard_rubin_df, compute_wald_test
from skmbm.analysis.scales import SCALES
from skmbm.analysis.summary import Summary
from skmbm.analysis.terms import TermSelection, find_column_terms, find_terms
from skmbm.distributions import check_level

ScalarOrArray = float | np.ndarray

_NEEDS_COVARIANCE_MESSAGE = (
    "needs their covariances, but only variances were pooled. Pool the model itself, or pass "
    "covariance matrices to pool. lifelines keeps none for robust errors."
)


class RSquared(NamedTuple):
    """A pooled R², with the bounds of its confidence interval."""

    estimate: float
    lower: float
    upper: float


@dataclass(frozen=True, repr=False, eq=False)
class PooledEstimate:
    """The result of `pool`, which prints as a table of coefficients.

    Values are numbers when one quantity was pooled, and arrays of shape (terms,) otherwise.
    ``pooled["age"]`` is the result for one term, and a factor's name or a list selects several.

    Attributes
    ----------
    estimates, variances : ndarray of shape (n_imputations,) or (n_imputations, terms)
        The results of each imputation. With a `transform` they are its linearization at
        `estimate`, so that all variances are in the original units.
    df_complete : float or ndarray of shape (terms,)
        Degrees of freedom that the analysis would have with no missing values. It is an array if
        the terms differ, as in a mixed model.
    names : tuple or None
        Names of the terms, when the input had any.
    within_covariance : ndarray of shape (terms, terms), or None
        Mean of the covariance matrices, when the input had any.
    """

    estimates: np.ndarray
    variances: np.ndarray
    df_complete: ScalarOrArray
    names: TermNames = None
    within_covariance: np.ndarray | None = None
    _component_mask: np.ndarray | bool = False  # These are as in `FitResult`.
    _positive_mask: np.ndarray | bool = False
    _statistics: dict[str, np.ndarray] = field(default_factory=dict)
    _null_values: ScalarOrArray = 0.0
    _interval_scale: str = "identity"

    @property
    def n_imputations(self) -> int:
        """Number of estimates pooled."""
        return len(self.estimates)

    @property
    def estimate(self) -> ScalarOrArray:
        """Mean of the estimates."""
        return self.estimates.mean(axis=0)

    @property
    def within(self) -> ScalarOrArray:
        """Mean of the variances."""
        return self.variances.mean(axis=0)

    @property
    def between(self) -> ScalarOrArray:
        """Variance of the estimates."""
        return (self.estimates - self.estimates[0]).var(axis=0, ddof=1)

    @property
    def variance(self) -> ScalarOrArray:
        """Total variance: ``within + (1 + 1 / n_imputations) * between``."""
        return self.within + self._inflation * self.between

    @property
    def covariance(self) -> np.ndarray | None:
        """Total covariance of shape (terms, terms), or None if the input had variances alone."""
        if self.within_covariance is None:
            return None
        return self.within_covariance + self._inflation * self._between_covariance

    @property
    def std_error(self) -> ScalarOrArray:
        """Square root of the total variance."""
        return np.sqrt(self.variance)

    @property
    def df(self) -> ScalarOrArray:
        """Degrees of freedom of the t distribution behind `interval` and `p_value`."""
        return compute_barnard_rubin_df(
            self._between_fraction, self.n_imputations, self.df_complete
        )

    @property
    def fmi(self) -> ScalarOrArray:
        """Fraction of the information about the estimate that is missing."""
        return self._between_fraction + (1 - self._between_fraction) * 2 / (self.df + 3)

    @property
    def p_value(self) -> ScalarOrArray:
        """Two-sided p-value for no effect: a true value of 0, or of 1 with ``transform="log"``.

        A pooled t test keeps its own hypothesis. It is NaN for probabilities, predictions and the
        variance of a random effect.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = np.where(self._effect == 0, 0, np.abs(self._effect) / self.std_error)
        return np.where(self._positive_mask, np.nan, 2 * stats.t.sf(scores, self.df))[()]

    @property
    def residual_variance(self) -> float | None:
        """Mean of the residual variances of mixed models, and None for other input."""
        variances = self._statistics.get("residual_variance")
        return None if variances is None else float(variances.mean())

    def interval(self, level: float = 0.95) -> tuple[ScalarOrArray, ScalarOrArray]:
        """Return the lower and upper bounds of the confidence interval of coverage `level`.

        That of a bounded quantity, such as a probability, is symmetric on a scale without bounds.
        """
        margin = stats.t.isf((1 - check_level(level)) / 2, self.df) * self.std_error
        estimate = np.asarray(self.estimate)
        lower, upper = (
            np.where(
                self._positive_mask,
                SCALES["log"].shift(estimate, step),
                SCALES[self._interval_scale].shift(estimate, step),
            )[()]
            for step in (-margin, margin)
        )
        return lower, upper

    def summary(self, exponentiate: bool = False, level: float = 0.95) -> Summary:
        """Return the table of coefficients.

        Parameters
        ----------
        exponentiate : bool, default=False
            Whether to give estimates and intervals as odds, hazard or rate ratios. Standard errors
            stay those of the coefficients, and variance components stay as they are.
        level : float, default=0.95
            Coverage of the intervals.

        Returns
        -------
        Summary
            A dict of columns that prints as a table. ``pd.DataFrame`` accepts it directly.
        """
        columns = self.to_dict(level)
        footer = []
        if exponentiate:
            if self._interval_scale != "identity":
                raise ValueError(
                    "exponentiate=True is for log ratios, but these estimates are bounded and "
                    "already on their original scale."
                )
            for title in "estimate", *_format_bound_titles(level):
                with np.errstate(over="ignore"):
                    ratios = np.exp(columns[title])
                columns[title] = np.where(self._component_mask, columns[title], ratios).tolist()
            footer.append("Estimates and intervals are ratios; std_error is that of the log ratio.")
            if np.any(self._component_mask):
                footer.append("Variances and covariances are in their own units.")
        if "r_squared" in self._statistics:
            unadjusted = self.r_squared().estimate
            adjusted = self.r_squared(adjusted=True).estimate
            footer.append(f"R-squared {unadjusted:.3f}, adjusted {adjusted:.3f}")
        if self.residual_variance is not None:
            footer.append(f"Residual variance {self.residual_variance:.5g}")
        return Summary(columns, self._title, footer)

    def to_dict(self, level: float = 0.95) -> dict[str, list]:
        """Return the table of coefficients by column, as data frame constructors take it."""
        columns = {
            "estimate": self.estimate,
            "std_error": self.std_error,
            "df": self.df,
            "p_value": self.p_value,
            **dict(zip(_format_bound_titles(level), self.interval(level), strict=True)),
            "fmi": self.fmi,
        }
        lists = {title: np.ravel(values).tolist() for title, values in columns.items()}
        return {"term": list(self._terms), **lists}

    def test(self, names: TermSelection) -> WaldTest:
        """Test that some terms are all zero, by the pooled Wald test (D1).

        Parameters
        ----------
        names : name or list of names
            A column's name stands for every term that reads it: its levels, powers, splines and
            interactions. A list holds terms or their indices; there a factor's name stands for
            its levels alone. "stage:age" stands for that interaction.

        Returns
        -------
        WaldTest
            It has `statistic`, `df` (numerator and denominator) and `p_value`.
        """
        indices = find_column_terms(names, self._terms) if isinstance(names, str) else []
        selected = self._select_terms(indices or find_terms(names, self._terms))
        within = selected.within_covariance
        if np.any(selected._positive_mask):
            raise ValueError("A Wald test does not hold for the variance of a random effect.")
        if np.isnan(selected._effect).any():
            raise ValueError(
                "Probabilities and predictions have no value that means no effect. To compare "
                "two, pool their difference and its variance from each table."
            )
        if within is None and np.size(selected.estimate) > 1:
            raise ValueError(f"A test of several terms {_NEEDS_COVARIANCE_MESSAGE}")
        return compute_wald_test(
            np.ravel(selected._effect),
            np.atleast_2d(selected.within if within is None else within),
            selected._between_covariance,
            self.n_imputations,
            float(np.min(selected.df_complete)),
        )

    def estimate_contrast(self, contrast: Any) -> PooledEstimate:
        """Pool a linear combination of the terms, or several.

        Parameters
        ----------
        contrast : str, dict, list of those, or array-like of shape (terms,) or (k, terms)
            Text such as ``"a - b"`` or ``"(a + b) / 2 - 1"``, a coefficient for some terms by
            name, or a coefficient for every term.

        Returns
        -------
        PooledEstimate
            With one term for each combination, whose `p_value` tests that it is zero.
        """
        titles, rows = build_contrast_matrix(contrast, self._terms)
        is_used = rows[:, :-1].any(axis=0)
        if not rows[:, :-1].any(axis=1).all():
            raise ValueError(f"Every contrast must contain a term, but they are {titles}.")
        selected = self._select_terms(np.flatnonzero(is_used).tolist())
        matrix = rows[:, :-1][:, is_used]
        within = selected.within_covariance
        if within is not None:
            within = matrix @ within @ matrix.T
            variances = np.tile(np.diag(within), (self.n_imputations, 1))
        elif np.count_nonzero(matrix, axis=1).max() > 1:
            raise ValueError(f"A combination of several terms {_NEEDS_COVARIANCE_MESSAGE}")
        else:
            variances = selected.variances @ (matrix**2).T
        estimates = selected.estimates @ matrix.T + rows[:, -1]
        df_complete = np.where(matrix != 0, selected.df_complete, np.inf).min(axis=1)
        pooled = PooledEstimate(estimates, variances, df_complete, tuple(titles), within)
        return pooled._select_terms(0 if len(titles) == 1 else list(range(len(titles))))

    def r_squared(self, adjusted: bool = False, level: float = 0.95) -> RSquared:
        """Return the R² of linear models, pooled as Fisher's z of its root (Harel, 2009).

        Parameters
        ----------
        adjusted : bool, default=False
            Whether to pool the adjusted R².
        level : float, default=0.95
            Coverage of the interval.

        Returns
        -------
        RSquared
            It has `estimate`, `lower` and `upper`.
        """
        if "r_squared" not in self._statistics:
            raise ValueError("r_squared needs fitted linear models, such as statsmodels' OLS.")
        r_squared_values = self._statistics["adjusted_r_squared" if adjusted else "r_squared"]
        roots = np.sign(r_squared_values) * np.sqrt(np.minimum(np.abs(r_squared_values), 1 - 1e-15))
        variances = 1 / np.maximum(self._statistics["n_rows"] - 3, 1)
        z = PooledEstimate(np.arctanh(roots), variances, np.inf)
        margin = special.ndtri((1 + check_level(level)) / 2) * z.std_error
        bounds = np.tanh(z.estimate + np.array([0, -margin, margin]))
        return RSquared(*np.maximum(bounds * np.abs(bounds), -np.inf if adjusted else 0).tolist())

    def imputations_needed(self, relative_error: float = 0.05) -> int:
        """Return how many imputations make every standard error repeatable (von Hippel, 2020).

        Parameters
        ----------
        relative_error : float, default=0.05
            How much a standard error may vary from one set of imputations to another, as a
            coefficient of variation.
        """
        relative_error = check_number("relative_error", relative_error, 0, strict=True)
        # The fraction is itself an estimate, so use the upper bound of its 95% interval.
        margin = special.ndtri(0.975) * math.sqrt(2 / self.n_imputations)
        fmi = special.expit(special.logit(np.nanmax(self.fmi)) + margin)
        return max(2, math.ceil(1 + (fmi / relative_error) ** 2 / 2))

    def __getitem__(self, names: TermSelection) -> PooledEstimate:
        indices = find_terms(names, self._terms)
        is_single = len(indices) == 1 and not isinstance(names, list)
        return self._select_terms(indices[0] if is_single else indices)

    def __contains__(self, name: Hashable) -> bool:
        return name in self._terms

    __iter__ = None  # Python would otherwise iterate through `__getitem__`.

    def __repr__(self) -> str:
        return repr(Summary(self.to_dict(), self._title))

    def _repr_html_(self) -> str:
        return Summary(self.to_dict(), self._title)._repr_html_()

    @property
    def _title(self) -> str:
        return f"Pooled over {self.n_imputations} imputations"

    @property
    def _terms(self) -> tuple[Hashable, ...]:
        return self.names or tuple(range(self.estimates[0].size))

    @property
    def _effect(self) -> np.ndarray:
        """The distance from the null value along the interval's scale, in the original units."""
        scale = SCALES[self._interval_scale]
        estimate = np.asarray(self.estimate)
        with np.errstate(all="ignore"):
            distance = scale.forward(estimate) - scale.forward(np.asarray(self._null_values))
            return distance / scale.derivative(estimate)

    @property
    def _inflation(self) -> float:
        return 1 + 1 / self.n_imputations

    @property
    def _between_fraction(self) -> np.ndarray:
        return self._inflation * self.between / np.where(self.variance == 0, 1, self.variance)

    @property
    def _between_covariance(self) -> np.ndarray:
        return np.atleast_2d(np.cov(self.estimates - self.estimates[0], rowvar=False))

    def _select_terms(self, terms: int | list[int]) -> PooledEstimate:
        indices = np.ravel(terms)
        matrix = self.within_covariance

        def select(values: Any) -> Any:
            return np.broadcast_to(values, len(self._terms))[terms]

        return replace(
            self,
            estimates=self.estimates.reshape(self.n_imputations, -1)[:, terms],
            variances=self.variances.reshape(self.n_imputations, -1)[:, terms],
            names=tuple(self._terms[term] for term in indices),
            within_covariance=None if matrix is None else matrix[np.ix_(indices, indices)],
            df_complete=simplify_df(select(self.df_complete)),
            _component_mask=select(self._component_mask),
            _positive_mask=select(self._positive_mask),
            _null_values=select(self._null_values),
        )


def simplify_df(df: Any) -> ScalarOrArray:
    """Return the degrees of freedom `df` as one number, if they are equal for all terms."""
    return float(np.min(df)) if np.min(df) == np.max(df) else np.asarray(df, np.float64)


def _format_bound_titles(level: float) -> tuple[str, str]:
    return f"{50 * (1 - level):g}%", f"{50 * (1 + level):g}%"
