"""The schema of a training table, which converts tables to matrices and back."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from skmbm.table.adapters.base import TableAdapter
from skmbm.table.column import Column, get_field_values, prefix_column_errors
from skmbm.table.column_data import EXACT_INTEGER_LIMIT, ColumnData
from skmbm.table.containers import are_feature_names, get_adapter_class, wrap_table
from skmbm.table.dtypes import SerializedValue, deserialize_dtype, serialize_dtype
from skmbm.table.filling import build_column, fill_column, to_float_dtype
from skmbm.table.options import find_column_index
from skmbm.table.type_inference import format_empty_column_notes, infer_columns


@dataclass(frozen=True)
class Schema:
    """The columns of a training table. Create one with `Schema.learn`.

    Attributes
    ----------
    columns : tuple of Column
    library : {"numpy", "pandas", "polars"}
        The library of the training table.
    dtypes : tuple
        The serialised dtype of each column.
    notes : tuple of str
        Messages on exclusions and inferred types; empty for an ordinary table.
    """

    columns: tuple[Column, ...]
    library: str = "numpy"
    dtypes: tuple[SerializedValue, ...] = ()
    notes: tuple[str, ...] = ()

    __getstate__ = get_field_values

    @classmethod
    def learn(
        cls,
        X: Any,
        *,
        categorical_features: Any = "from_dtype",
        missing_values: Any = np.nan,
        passthrough: Any = None,
    ) -> Schema:
        """Infer the schema of the training table `X`.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_columns)
        categorical_features : "from_dtype", "all", None or array-like, default="from_dtype"
            Names, indices or a boolean mask of the columns that hold labels, in addition to
            the text, categorical and boolean ones.
        missing_values : scalar, list or dict, default=np.nan
            Additional missing-value markers, for all columns or by column.
        passthrough : array-like, default=None
            Names, indices or a boolean mask of the columns that are never validated or imputed.

        Returns
        -------
        Schema
        """
        table = wrap_table(X)
        columns, notes = infer_columns(table, categorical_features, missing_values, passthrough)
        dtypes = [
            table.get_dtype_for_labels(j, column.public_labels)
            if column.is_identifier
            else table.dtypes[j]
            for j, column in enumerate(columns)
        ]
        return cls((), table.library, (), tuple(notes)).append_columns(columns, dtypes)

    def append_columns(self, columns: Sequence[Column], dtypes: Sequence[Any]) -> Schema:
        """Return this schema with `columns` appended, whose native dtypes are `dtypes`."""
        serialized_dtypes = (*self.dtypes, *map(serialize_dtype, dtypes))
        return replace(self, columns=(*self.columns, *columns), dtypes=serialized_dtypes)

    def mark_computed_columns(self, column_indices: Sequence[int]) -> Schema:
        """Return this schema with the rule-computed `column_indices` marked as not empty."""
        columns = tuple(
            replace(column, is_empty=False, is_never_imputed=False)
            if j in column_indices
            else column
            for j, column in enumerate(self.columns)
        )
        outdated_notes = format_empty_column_notes(self.columns)
        notes = [
            note for note in self.notes if note not in outdated_notes
        ] + format_empty_column_notes(columns)
        return replace(self, columns=columns, notes=tuple(notes)) if column_indices else self

    @cached_property
    def names(self) -> tuple[Hashable, ...]:
        """The training table's column names, or 0, 1, ... for an array."""
        return tuple(column.name for column in self.columns)

    @property
    def n_labels(self) -> np.ndarray:
        """The number of labels in each column, 0 where it is encoded as numbers."""
        return np.array([len(column.labels) for column in self.columns], dtype=np.int64)

    def get_column_index(self, column: Hashable) -> int:
        """Return the index of `column`, matched by name or else by index."""
        return find_column_index(column, self.names)

    def encode(self, X: Any) -> np.ndarray:
        """Convert the table `X` to a new, writable, C-ordered float64 matrix.

        Labels become their codes, and dates and durations numbers. Missing values and labels
        unseen in training become NaN.
        """
        table = self._validate_table(X)
        remaining_columns: Iterable[int] = range(table.shape[1])
        if self._is_numeric_matrix(table):
            numbers = table.to_matrix()
            matrix = np.array(numbers, dtype=np.float64, order="C")
            if self._column_mask_by_marker:
                matrix[~self._get_observed_mask(numbers)] = np.nan
            if not np.isinf(matrix).any():  # else the per-column path names the invalid column
                remaining_columns = self._non_numeric_columns
        else:
            matrix = np.empty(table.shape)
        for j in remaining_columns:
            column = self.columns[j]
            matrix[:, j] = np.nan
            with (
                suppress(TypeError, ValueError)
                if column.passthrough
                else prefix_column_errors(table.names[j])
            ):
                matrix[:, j] = column.encode(self._read_column(table, j))
        return matrix

    def get_missing_mask(self, X: Any) -> np.ndarray:
        """Return a boolean matrix of the missing values of `X`.

        A label unseen in training is not missing, nor is any value of a passthrough column.
        """
        table = self._validate_table(X)
        if self._is_numeric_matrix(table):
            return np.ascontiguousarray(~self._get_observed_mask(table.to_matrix()))
        missing_mask = np.zeros(table.shape, bool)
        for j, name in enumerate(table.names):
            if not self.columns[j].passthrough:
                with prefix_column_errors(name):
                    missing_mask[:, j] = self._read_column(table, j).missing_mask
        return missing_mask

    def get_integer_mask(self, X: Any) -> np.ndarray:
        """Return a mask of the columns of `X` whose imputed values `keep_dtypes` rounds."""
        table = self._validate_table(X)
        return np.array(
            [
                column.kind == "number"
                and not column.passthrough
                and self._read_column(table, j).holds_integers
                for j, column in enumerate(self.columns)
            ]
        )

    def complete(
        self,
        X: Any,
        filled: np.ndarray,
        *,
        keep_dtypes: bool = False,
        fill_empty_columns: bool = True,
        includes_observed: bool = False,
    ) -> Any:
        """Fill the missing values of `X`, leaving its observed values unchanged.

        A value stays missing where `filled` is NaN or `Column.get_suppressed_mask` is true.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_columns)
        filled : ndarray of the same shape
            Encoded imputed values. It may be overwritten and become part of the result.
        keep_dtypes : bool, default=False
            Whether to round imputed values in integer columns rather than cast to float.
        fill_empty_columns : bool, default=True
            Whether to fill the numeric columns that were empty in training. Their values are
            placeholders, which must not be mistaken for samples.
        includes_observed : bool, default=False
            Whether `filled` is ``encode(X)`` with only its NaN replaced, which avoids
            copying the observed values of a numeric table back.

        Returns
        -------
        ndarray or data frame
            A new table of the same type as `X`.
        """
        table = self._validate_table(X)
        if filled.shape != table.shape:
            raise ValueError(f"Expected filled of shape {table.shape}, got {filled.shape}.")
        filled = self._mask_suppressed_values(filled, fill_empty_columns)
        includes_observed = includes_observed and not self._suppressed_columns
        matrix = self._complete_numeric_matrix(table, filled, keep_dtypes, includes_observed)
        if matrix is not None:
            return table.wrap_matrix(matrix)
        columns = []
        for j, column in enumerate(self.columns):
            if column.passthrough:
                columns.append(table.get_native_column(j))
                continue
            with prefix_column_errors(table.names[j]):
                column_data = self._read_column(table, j)
                columns.append(
                    fill_column(table, j, column, column_data, filled[:, j], keep_dtypes)
                )
        return table.assemble_table(columns)

    def build_table(self, matrix: np.ndarray) -> Any:
        """Convert the encoded `matrix` to a table with the training table's type and dtypes.

        NaN, suppressed values and the columns that were empty in training become missing. If
        the training table's library is not installed, the result is an object array.
        """
        try:
            dtypes = [deserialize_dtype(serialized) for serialized in self.dtypes]
            empty_table = get_adapter_class(self.library).create_empty(self.names, dtypes)
        except ImportError:
            empty_table = get_adapter_class("numpy").create_empty(
                self.names, [np.dtype(object)] * len(self.names)
            )
        matrix = self._mask_suppressed_values(matrix, fill_empty_columns=False)
        columns = []
        for j, column in enumerate(self.columns):
            with prefix_column_errors(column.name):
                columns.append(build_column(empty_table, j, column, matrix[:, j]))
        return empty_table.assemble_table(columns)

    def _mask_suppressed_values(self, matrix: np.ndarray, fill_empty_columns: bool) -> np.ndarray:
        matrix = matrix.astype(np.float64) if self._suppressed_columns else matrix
        for j in self._suppressed_columns:
            column = self.columns[j]
            is_placeholder = column.is_empty and not fill_empty_columns
            matrix[column.get_suppressed_mask(matrix[:, j]) | is_placeholder, j] = np.nan
        return matrix

    def _complete_numeric_matrix(
        self, table: TableAdapter, filled: np.ndarray, keep_dtypes: bool, includes_observed: bool
    ) -> np.ndarray | None:
        """Complete a numeric `table` as one matrix, if the result has a single float dtype."""
        if not table.numeric_dtypes or not self._is_numeric_matrix(table):
            return None
        has_integers = any(dtype.kind != "f" for dtype in table.numeric_dtypes)
        dtypes = {dtype if dtype.kind == "f" else np.dtype(float) for dtype in table.numeric_dtypes}
        dtype = dtypes.pop()
        if dtypes or dtype.itemsize > 8 or (has_integers and keep_dtypes):
            return None
        if self._non_numeric_columns and (
            has_integers or dtype != np.float64 or not self._labels_are_floats
        ):
            return None
        if has_integers and _exceeds_exact_integer_range(table.to_matrix()):
            return None
        matrix = np.require(to_float_dtype(filled, dtype), requirements="W")
        if includes_observed and not self._non_numeric_columns:
            return matrix
        numbers = table.to_matrix()
        observed_mask = self._get_observed_mask(numbers)
        for j in self._non_numeric_columns:
            fill_mask = ~observed_mask[:, j] & ~np.isnan(matrix[:, j])
            matrix[fill_mask, j] = self.columns[j].decode(matrix[fill_mask, j])
        np.copyto(matrix, numbers, where=observed_mask)
        return matrix

    def _validate_table(self, X: Any) -> TableAdapter:
        table = wrap_table(X)
        if table.names == self.names:
            return table
        if len(table.names) != len(self.names):
            raise ValueError(
                f"X has {len(table.names)} columns, but training had {len(self.names)}."
            )
        # a frame created from an array has no names to compare with string names
        has_default_names = tuple(range(len(self.names))) in (table.names, self.names)
        skip_name_check = has_default_names and (
            are_feature_names(table.names) or are_feature_names(self.names)
        )
        if not skip_name_check and "numpy" not in (table.library, self.library):
            actual_name, expected_name = next(
                p for p in zip(table.names, self.names, strict=True) if p[0] != p[1]
            )
            raise ValueError(
                f"X has column {actual_name!r} where training had {expected_name!r}. The columns "
                "must have the same names and order."
            )
        return table

    def _read_column(self, table: TableAdapter, j: int) -> ColumnData:
        return table.get_column_data(j).mask_markers(self.columns[j].missing_markers)

    def _is_numeric_matrix(self, table: TableAdapter) -> bool:
        """Return whether `table` is all numeric, and a common dtype preserves its markers."""
        if not table.numeric_dtypes or self._has_passthrough:
            return False
        return len(table.numeric_dtypes) == 1 or all(
            float(marker).is_integer() and abs(marker) < 2**24
            for marker in self._column_mask_by_marker
        )

    def _get_observed_mask(self, numbers: np.ndarray) -> np.ndarray:
        observed_mask = numbers == numbers
        for marker, column_mask in self._column_mask_by_marker.items():
            observed_mask &= (numbers != marker) | ~column_mask
        return observed_mask

    @cached_property
    def _column_mask_by_marker(self) -> dict[Any, np.ndarray]:
        """For each numeric missing-value marker, a mask of the columns to which it applies."""
        numbers = {
            m for column in self.columns for m in column.missing_markers if isinstance(m, Real)
        }
        return {
            m: np.array([m in column.missing_markers for column in self.columns]) for m in numbers
        }

    @cached_property
    def _has_passthrough(self) -> bool:
        return any(column.passthrough for column in self.columns)

    @cached_property
    def _suppressed_columns(self) -> tuple[int, ...]:
        return tuple(
            j for j, c in enumerate(self.columns) if c.is_empty or c.is_never_imputed or c.n_private
        )

    @cached_property
    def _non_numeric_columns(self) -> tuple[int, ...]:
        return tuple(j for j, column in enumerate(self.columns) if column.kind != "number")

    @cached_property
    def _labels_are_floats(self) -> bool:
        """Whether every non-numeric column has labels that float64 represents exactly."""
        return all(
            self.columns[j].kind == "label"
            and all(type(x) in (int, float) and float(x) == x for x in self.columns[j].labels)
            for j in self._non_numeric_columns
        )


def _exceeds_exact_integer_range(numbers: np.ndarray) -> bool:
    return bool((numbers >= EXACT_INTEGER_LIMIT).any() or (numbers <= -EXACT_INTEGER_LIMIT).any())
