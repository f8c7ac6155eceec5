"""A paper's first table, pooled over imputations."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from skmbm._runtime.validation import check_weights
from skmbm.analysis.long_format import open_imputations
from skmbm.analysis.missingness_patterns import compute_missing_mask
from skmbm.analysis.summary import Description
from skmbm.table import Schema, wrap_table
from skmbm.table.options import find_column_index, resolve_column_indices
from skmbm.table.profile import ColumnProfile

_OVERALL = "Overall"
_MAX_LEVEL_COUNT = 100  # Of one column; more would not fit on a page.

type _Statistics = dict[str, float]


def describe_imputations(
    tables: Any,
    by: Hashable | None = None,
    weights: Any = None,
    *,
    medians: Any = "auto",
    categorical_features: Any = "from_dtype",
    X: Any = None,
    missing_values: Any = np.nan,
) -> Description:
    """Summarize each column of the imputed `tables`, overall and by group.

    Each statistic is the mean over the tables; a standard deviation is the root of the mean
    variance. Dates, identifiers and columns with over 100 labels are listed as omitted.

    Parameters
    ----------
    tables : list of tables
        Completed copies of one table, such as `GibbsImputer.sample_imputations` gives.
    by : column name or index, optional
        The column that defines the groups. It may itself be imputed.
    weights : column name or array-like of shape (n_rows,), optional
        Sampling weights. They apply to everything but the counts of rows.
    medians : "auto" or array-like, default="auto"
        The numeric columns to print as median and quartiles, in place of mean and standard
        deviation. By default they are those with a skewness beyond 1.
    categorical_features : "from_dtype", "all" or array-like, default="from_dtype"
        Columns that hold labels, besides the text, categorical, boolean and two-valued ones.
    X : table, optional
        The table before imputation, from which to count the imputed cells. It is needed only if
        `tables` is not the list that `sample_imputations` returned.
    missing_values : scalar, list or dict, default=np.nan
        Missing value markers in `X`, besides NaN, None, NA, NaT and null.

    Returns
    -------
    Description
        It prints as the paper's table. It is a dict of columns, with one row per variable, level
        and group and all statistics as numbers, which ``pd.DataFrame`` accepts. Its `text` holds
        the printed cells in the same way.
    """
    missing_counts = getattr(tables, "missing_counts", None)
    tables = [tables] if hasattr(tables, "columns") else list(tables)
    if not tables:
        raise ValueError("There are no imputed tables.")
    adapters = open_imputations(wrap_table(tables[0]), tables)
    names = adapters[0].names
    schemas = [Schema.learn(a, categorical_features=categorical_features) for a in adapters]
    matrices = [schema.encode(a) for schema, a in zip(schemas, adapters, strict=True)]
    by_index = None if by is None else find_column_index(by, names, "by")
    is_weight_column = weights is not None and np.ndim(weights) == 0
    weight_index = find_column_index(weights, names, "weights") if is_weight_column else None
    if X is not None:
        original = wrap_table(X)
        counts = compute_missing_mask(original, missing_values).sum(axis=0).tolist()
        missing_counts = dict(zip(original.names, counts, strict=True))

    # Pool the labels first, since a rare one may be absent from some tables.
    levels = [_list_levels(schemas, matrices, j, j == by_index) for j in range(len(names))]
    candidates = [j for j in range(len(names)) if j not in (by_index, weight_index)]
    indices = [j for j in candidates if _can_describe(schemas[0], j, levels[j])]
    if by_index is not None and not _can_describe(schemas[0], by_index, levels[by_index]):
        raise ValueError(f"by={by!r} must be a column of at most {_MAX_LEVEL_COUNT} labels.")
    values = np.array([_recode(s, m, levels) for s, m in zip(schemas, matrices, strict=True)])
    row_weights = [
        check_weights(matrix[:, weight_index] if is_weight_column else weights, len(matrix))
        for matrix in matrices
    ]
    group_masks = {_OVERALL: np.ones(values.shape[:2], bool)}
    if by_index is not None:
        for code, label in enumerate(levels[by_index]):
            group_masks[f"{names[by_index]} = {label}"] = values[..., by_index] == code

    records = []
    for group, masks in group_masks.items():
        records.append({"variable": None, "group": group, "count": masks.sum(axis=1).mean()})
    for j in indices:
        n_imputed = _count_imputed_cells(values[..., j], names[j], missing_counts)
        for group, masks in group_masks.items():
            pooled = _pool_statistics(values[..., j], masks, row_weights, len(levels[j]))
            for level, statistics in zip(levels[j] or [None], pooled, strict=True):
                keys = {"variable": names[j], "level": level, "group": group}
                records.append(keys | statistics | {"n_imputed": n_imputed})

    if isinstance(medians, str) and medians == "auto":
        median_indices = {j for j in indices if ColumnProfile.from_cells(values[0, :, j]).is_skewed}
    else:
        median_indices = resolve_column_indices("medians", medians, names)
    footer = []
    if weights is not None:
        footer.append("Counts are of rows; all other statistics are weighted.")
    if missing_counts is None or any(names[j] not in missing_counts for j in indices):
        footer.append("Imputed counts cells that differ between the tables; pass X to count all.")
    if omitted := [str(names[j]) for j in candidates if j not in indices]:
        footer.append(f"Omitted: {', '.join(omitted)}.")
    title = f"Pooled over {len(tables)} imputations"
    return Description.from_records(records, {names[j] for j in median_indices}, title, footer)


def _list_levels(
    schemas: list[Schema], matrices: list[np.ndarray], j: int, is_categorical: bool
) -> list[Any]:
    """Return the labels of column `j` in all tables, or an empty list if it is numeric."""
    if labels := [label for schema in schemas for label in schema.columns[j].labels]:
        return list(dict.fromkeys(labels))
    numbers = ColumnProfile.from_cells(np.concatenate([m[:, j] for m in matrices])).values
    if not is_categorical and len(numbers) != 2:
        return []
    return [int(number) if number.is_integer() else number for number in numbers.tolist()]


def _can_describe(schema: Schema, j: int, levels: list[Any]) -> bool:
    column = schema.columns[j]
    is_informative = not (column.is_identifier or column.is_empty)
    return is_informative and column.kind in ("number", "label") and len(levels) <= _MAX_LEVEL_COUNT


def _recode(schema: Schema, matrix: np.ndarray, levels: list[list[Any]]) -> np.ndarray:
    """Return `matrix` with each categorical column as indices into its `levels`."""
    matrix = matrix.copy()
    for j, column in enumerate(schema.columns):
        observed_mask = ~np.isnan(matrix[:, j])
        if column.labels:
            codes = {label: code for code, label in enumerate(levels[j])}
            new_codes = np.array([codes[label] for label in column.labels])
            matrix[observed_mask, j] = new_codes[matrix[observed_mask, j].astype(np.intp)]
        elif levels[j]:
            matrix[observed_mask, j] = np.searchsorted(levels[j], matrix[observed_mask, j])
    return matrix


def _count_imputed_cells(cells: np.ndarray, name: Hashable, missing_counts: Any) -> int:
    """Count the imputed ones among (tables, rows) `cells`; an inapplicable cell stays missing."""
    if missing_counts is not None and name in missing_counts:
        return int(missing_counts[name] - np.isnan(cells).all(axis=0).sum())
    return int((np.fmax.reduce(cells) > np.fmin.reduce(cells)).sum())


def _pool_statistics(
    cells: np.ndarray, masks: np.ndarray, weights: list[np.ndarray | None], n_levels: int
) -> list[_Statistics]:
    """Return the statistics of each level, or of the numbers, averaged over the tables."""
    totals: list[defaultdict] = [defaultdict(list) for _ in range(max(n_levels, 1))]
    for values, mask, row_weights in zip(cells, masks, weights, strict=True):
        mask = mask & ~np.isnan(values)
        selected_weights = None if row_weights is None else row_weights[mask]
        statistics = _compute_statistics(values[mask], selected_weights, n_levels)
        for total, level_statistics in zip(totals, statistics, strict=True):
            for title, value in level_statistics.items():
                total[title].append(value)
    pooled = [{title: float(np.mean(v)) for title, v in total.items()} for total in totals]
    for statistics_by_title in pooled:
        if "variance" in statistics_by_title:
            statistics_by_title["std"] = statistics_by_title.pop("variance") ** 0.5
    return pooled


def _compute_statistics(
    values: np.ndarray, weights: np.ndarray | None, n_levels: int
) -> Iterator[_Statistics]:
    """Yield one table's statistics. Those that its rows cannot determine are absent."""
    n_rows = len(values)
    has_weight = n_rows > 0 and (weights is None or weights.any())
    if n_levels:
        for code in range(n_levels):
            is_level = values == code
            percent = {"percent": 100 * np.average(is_level, weights=weights)} if has_weight else {}
            yield {"count": is_level.sum(), **percent}
        return
    statistics = {"count": float(n_rows)}
    if has_weight:
        statistics["mean"] = np.average(values, weights=weights)
        method: Any = "linear" if weights is None else "inverted_cdf"
        quartiles = np.quantile(values, [0.25, 0.5, 0.75], method=method, weights=weights)
        statistics |= dict(zip(("q1", "median", "q3"), quartiles, strict=True))
        if n_rows > 1:
            mean_square = np.average((values - statistics["mean"]) ** 2, weights=weights)
            statistics["variance"] = mean_square * n_rows / (n_rows - 1)
    yield statistics
