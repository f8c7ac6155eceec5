"""Mapping between a table's columns and a latent class model's labels and measurements."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
from scipy.special import logsumexp
from scipy.stats import iqr

from skmbm.distributions import GaussianMixtures, NumericDistribution, ValueRange
from skmbm.latent.patterns import (
    ResponsePatterns,
    compute_posteriors,
    split_parameter_table,
    to_slots,
)
from skmbm.latent.profiles import compute_uncensored_normals, sample_rows
from skmbm.latent.type_inference import is_informative
from skmbm.table import Schema
from skmbm.table.column import Column, format_first_values
from skmbm.table.outliers import mask_outliers
from skmbm.table.ranges import estimate_ranges
from skmbm.table.rounding import estimate_rounding_step
from skmbm.table.standardization import TableScaler

ArraysByColumn = dict[Hashable, np.ndarray]

_MIN_STD = 1e-6  # In scales. Applies where adjacent values are even closer.
_MAX_STANDARDIZED_VALUE = 1e100  # In scales. Its square is still finite.


def get_display_labels(column: Column) -> np.ndarray:
    """Return the labels of `column`, with one None for all those that identify individuals."""
    labels = column.get_label_array()[: len(column.public_labels)]
    return np.append(labels, np.array([None])) if column.n_private else labels


@dataclass(frozen=True)
class ColumnPartition:
    """The indices of the modelled columns, and the standardisation of the measurements.

    Attributes
    ----------
    label_columns, n_labels : ndarray
        The indices of the label columns, and their numbers of labels.
    measurement_columns, centers, scales, min_std : ndarray
        The columns that are normal within each class. `min_std` is the lower bound of a
        class's standard deviation, in scales.
    ranges : ValueRange or None
        The valid range of each column of the table, if there are measurements.
    outliers : tuple of (column_index, value)
        Isolated extreme values of the training table. They are treated as missing.
    rounding_steps : ndarray
        The step to which each measurement was rounded, in scales, or 0.
    """

    label_columns: np.ndarray
    n_labels: np.ndarray
    measurement_columns: np.ndarray
    centers: np.ndarray
    scales: np.ndarray
    min_std: np.ndarray
    ranges: ValueRange | None
    outliers: tuple[tuple[int, float], ...]
    rounding_steps: np.ndarray

    @classmethod
    def fit(cls, schema: Schema, X: np.ndarray, weights: np.ndarray) -> tuple[Self, list[str]]:
        """Partition the columns of the encoded training matrix `X`; also return notes."""
        columns = schema.columns
        ranges = None
        notes = []
        outliers: tuple[tuple[int, float], ...] = ()
        informative_columns = [
            j for j, column in enumerate(columns) if is_informative(column, X[:, j], weights)
        ]
        label_columns = np.array([j for j in informative_columns if columns[j].labels], np.intp)
        measurement_columns = np.array(
            [j for j in informative_columns if not columns[j].labels], np.intp
        )
        steps = np.zeros(len(columns))
        if len(measurement_columns):
            scaler = TableScaler.fit(X, columns)
            ranges = estimate_ranges(scaler, columns, X)
            # No class extrapolates.
            ranges = replace(ranges, bound_tolerance=0 * ranges.bound_tolerance)
            outliers = scaler.outliers
            notes = scaler.format_outlier_messages(columns)
            steps = scaler.layout.steps * scaler.scales * scaler.nonconstant_mask
        values = mask_outliers(X, outliers)[:, measurement_columns]
        # Quantiles of the distinct values are robust to heavy tails and to many zeros.
        distinct_values = [np.unique(cells[~np.isnan(cells)]) for cells in values.T]
        centers = np.array([np.median(distinct) for distinct in distinct_values])
        scales = np.array([iqr(distinct, scale="normal") or 1.0 for distinct in distinct_values])
        # A class's standard deviation is at least the rounding error of the column's step.
        min_std = np.maximum(steps[measurement_columns] / np.sqrt(12) / scales, _MIN_STD)
        numeric_columns = [columns[j] for j in measurement_columns if columns[j].kind == "number"]
        if integer_column_names := [column.name for column in numeric_columns if column.is_integer]:
            notes.append(
                f"The whole numbers in {format_first_values(integer_column_names)} are modelled as "
                "normal within each class. List any column of codes in categorical_features."
            )

        n_labels = np.array([len(get_display_labels(columns[j])) for j in label_columns], np.int64)
        rounding_steps = np.array([*map(estimate_rounding_step, distinct_values)]) / scales
        measurements = measurement_columns, centers, scales, min_std
        partition = cls(label_columns, n_labels, *measurements, ranges, outliers, rounding_steps)
        return partition, notes

    def get_ignored_columns(self, schema: Schema) -> list[Column]:
        """Return the columns of `schema` that are not modelled."""
        used_columns = {*self.label_columns, *self.measurement_columns}
        return [column for j, column in enumerate(schema.columns) if j not in used_columns]

    def get_range(self, column_index: int) -> ValueRange:
        """Return the valid range of the measurement at `column_index`."""
        return cast(ValueRange, self.ranges).take_column(column_index)

    def to_original_units(
        self, parameter_table: np.ndarray, add_centers: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and standard deviations of `parameter_table` in original units."""
        _, means, std_devs = split_parameter_table(parameter_table, len(self.measurement_columns))
        scales = self.scales[:, None]
        return add_centers * self.centers[:, None] + means * scales, std_devs * scales

    def split_parameters_by_column(
        self, schema: Schema, parameter_table: np.ndarray, add_centers: bool = True
    ) -> tuple[ArraysByColumn, ArraysByColumn, ArraysByColumn]:
        """Return profiles, means and standard deviations by name; empty for unused columns."""
        profile_by_column = dict(
            zip(
                self.label_columns,
                np.split(parameter_table[1:], self.n_labels.cumsum()),
                strict=False,
            )
        )
        other_columns = np.delete(np.arange(len(schema.names)), self.measurement_columns)
        profiles = {
            schema.names[j]: profile_by_column.get(j, parameter_table[:0]).T for j in other_columns
        }
        names = [schema.names[j] for j in self.measurement_columns]
        means, std_devs = (
            dict(zip(names, parameters, strict=True))
            for parameters in self.to_original_units(parameter_table, add_centers)
        )
        return profiles, means, std_devs

    def build_patterns(self, X: np.ndarray, weights: np.ndarray | None) -> ResponsePatterns:
        """Collect the distinct rows of an encoded table."""
        codes = self._get_label_codes(X)
        values = self._standardize_measurements(X)
        return ResponsePatterns.from_rows(codes, self.n_labels, values, self.min_std, weights)

    def compute_posteriors(
        self, parameter_table: np.ndarray, X: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's class probabilities, and its log likelihood in the columns' units."""
        slots = to_slots(self._get_label_codes(X), self.n_labels)[0]
        values = self._standardize_measurements(X)
        probabilities, log_likelihoods = compute_posteriors(parameter_table, slots, values)
        for column, scale in zip(values.T, self.scales, strict=True):
            log_likelihoods -= ~np.isnan(column) * np.log(scale)
        return probabilities, log_likelihoods

    def score_rows(self, parameter_table: np.ndarray, X: np.ndarray) -> np.ndarray:
        """Return each row's log likelihood, with mean densities over the rounding intervals."""
        if not self.rounding_steps.any():
            return self.compute_posteriors(parameter_table, X)[1]
        labels_only = X.copy()
        labels_only[:, self.measurement_columns] = np.nan
        probabilities, log_likelihoods = self.compute_posteriors(parameter_table, labels_only)
        with np.errstate(divide="ignore"):
            scores = np.log(probabilities)
        _, means, std_devs = split_parameter_table(parameter_table, len(self.scales))
        for j, cells in enumerate(self._standardize_measurements(X).T):
            values, value_indices = np.unique(cells, return_inverse=True)
            normals = GaussianMixtures(
                np.ones((scores.shape[1], 1)), *np.array([means[j], std_devs[j]])[..., None]
            )
            table = NumericDistribution.from_mixtures(normals).logpdf_rounded(
                values[:, None], self.rounding_steps[j]
            )
            scores += np.nan_to_num(table - np.log(self.scales[j]))[value_indices]
        return np.asarray(log_likelihoods + logsumexp(scores, axis=1))

    def sample_encoded_rows(
        self,
        schema: Schema,
        parameter_table: np.ndarray,
        profiles: list[np.ndarray],
        n_rows: int,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return `n_rows` new encoded rows, with measurements within their columns' ranges."""
        means, std_devs = self.to_original_units(parameter_table)
        for j, column_index in enumerate(self.measurement_columns):
            means[j], std_devs[j] = compute_uncensored_normals(
                means[j], std_devs[j], self.get_range(column_index)
            )
        codes, values = sample_rows(parameter_table[0], profiles, means, std_devs, n_rows, rng)
        X = np.empty((n_rows, len(schema.columns)))
        X[:, np.delete(np.arange(len(schema.columns)), self.measurement_columns)] = codes
        for column_index, samples in zip(self.measurement_columns, values.T, strict=True):
            lower, upper = self.get_range(column_index).limits
            if schema.columns[column_index].is_integer:
                samples = np.rint(samples)
                lower = np.ceil(lower)
            X[:, column_index] = np.clip(samples, lower, upper)
        return X

    def compute_log_jacobian(self, patterns: ResponsePatterns) -> float:
        """Return the term that converts a standardised log likelihood to the original units."""
        return -float(patterns.weights @ ~np.isnan(patterns.values) @ np.log(self.scales))

    def _get_label_codes(self, X: np.ndarray) -> np.ndarray:
        return np.minimum(X[:, self.label_columns], self.n_labels - 1)

    def _standardize_measurements(self, X: np.ndarray) -> np.ndarray:
        X = mask_outliers(X, self.outliers) if self.outliers else X  # Masking copies all columns.
        values = (X[:, self.measurement_columns] - self.centers) / self.scales
        return np.clip(values, -_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE)
