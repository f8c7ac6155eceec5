"""A table and its imputations in long format, for export to other programs."""

from typing import Any

import narwhals as nw
import numpy as np

from skmbm.analysis.missingness_patterns import compute_missing_mask
from skmbm.table import convert_table, wrap_table
from skmbm.table.adapters.base import TableAdapter

_KEY_COLUMNS = ".imp", ".id"


def stack_imputations(X: Any, tables: Any, *, missing_values: Any = np.nan) -> Any:
    """Concatenate `X` and its imputations `tables` by row, as ``as.mids`` of R's mice reads them.

    Parameters
    ----------
    X : array-like or data frame of shape (n_rows, n_columns)
        The table with its missing values.
    tables : list of tables
        Completed copies of X, such as `GibbsImputer.sample_imputations` gives.
    missing_values : scalar, list or dict, default=np.nan
        Missing value markers in X, besides NaN, None, NA, NaT and null. They become nulls.

    Returns
    -------
    ndarray or data frame of shape ((1 + len(tables)) * n_rows, 2 + n_columns)
        A table of X's type. Its first column, ".imp", is 0 for X itself and 1, 2, ... for the
        imputations. The second, ".id", counts the rows of each from 1, in place of any index.
    """
    original = wrap_table(X)
    if conflicts := [key for key in _KEY_COLUMNS if key in original.names]:
        raise ValueError(f"X already has a column {conflicts[0]!r}. Rename it.")
    imputed_tables = [
        convert_table(imputed_table, original.library)
        for imputed_table in open_imputations(original, tables)
    ]
    missing_mask = compute_missing_mask(original, missing_values)
    imputations, rows = np.indices((1 + len(imputed_tables), len(missing_mask))).reshape(2, -1)
    if original.library == "numpy":
        is_numeric = all(block.dtype.kind == "f" for block in (original.native, *imputed_tables))
        stacked = np.vstack(
            [original.native, *imputed_tables], dtype=np.float64 if is_numeric else object
        )
        stacked[: len(missing_mask)][missing_mask] = np.nan
        return np.column_stack([imputations, rows + 1, stacked])
    keys = dict(zip(_KEY_COLUMNS, (imputations, rows + 1), strict=True))
    stack = _stack_pandas if original.library == "pandas" else _stack_polars
    return stack(original.native, missing_mask, imputed_tables, keys)


def open_imputations(original: TableAdapter, tables: Any) -> list[TableAdapter]:
    """Check that `tables` is one completed copy of `original`, or several."""
    is_single = nw.dependencies.is_into_dataframe(tables) or not np.iterable(tables)
    table_list = [tables] if is_single else list(tables)
    # `np.ndim` would convert a data frame, which fails for mixed dtypes.
    is_row_list = any(
        not nw.dependencies.is_into_dataframe(item) and np.ndim(item) == 1
        for item in table_list[:1]
    )
    imputed_tables = [wrap_table(table) for table in ([tables] if is_row_list else table_list)]
    if not imputed_tables:
        raise ValueError("There are no imputed tables.")
    for table_index, imputed_table in enumerate(imputed_tables):
        has_names = "numpy" not in (imputed_table.library, original.library)
        if imputed_table.shape != original.shape or (
            has_names and imputed_table.names != original.names
        ):
            raise ValueError(
                f"The imputations must be copies of X, with its {original.shape[0]:,} rows and its "
                f"columns in the same order, but table {table_index} (counting from 0) is not."
            )
    return imputed_tables


def _stack_pandas(
    X: Any, missing_mask: np.ndarray, imputed_tables: list[Any], keys: dict[str, np.ndarray]
) -> Any:
    pd = nw.dependencies.get_pandas()
    marker_mask = missing_mask & ~X.isna().to_numpy()
    blocks = [
        X.mask(marker_mask),
        *(imputed_table.set_axis(X.columns, axis=1) for imputed_table in imputed_tables),
    ]
    return pd.concat([pd.DataFrame(keys), pd.concat(blocks, ignore_index=True)], axis=1)


def _stack_polars(
    X: Any, missing_mask: np.ndarray, imputed_tables: list[Any], keys: dict[str, np.ndarray]
) -> Any:
    pl = nw.dependencies.get_polars()
    masked = X.select(
        pl.when(pl.Series(~column_mask)).then(column).alias(column.name)
        for column, column_mask in zip(X.get_columns(), missing_mask.T, strict=True)
    )
    renamed = [
        imputed_table.rename(dict(zip(imputed_table.columns, X.columns, strict=True)))
        for imputed_table in imputed_tables
    ]
    return pl.DataFrame(keys).hstack(pl.concat([masked, *renamed], how="vertical_relaxed"))
