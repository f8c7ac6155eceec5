"""Size-dependent defaults of the Markov blanket model, each with its rationale.

Each default varies gradually, so one more row, column or label never changes the kind of
prediction.
"""

from itertools import pairwise

import numpy as np

from skmbm._runtime.simd import LANE_COUNT
from skmbm.table.layout import Layout

MAX_COLUMNS = 2_000  # The search for related columns is quadratic in time and memory.
MAX_LABELS = 200_000  # Over all columns. Every mixture component stores one probability per label.
_MAX_ROW_COUNT = 50_000
_MAX_CELL_COUNT = 4_000_000
_MIN_ROW_COUNT = 5_000
_LARGE_ROW_COUNT_RANGE = 20_000, 50_000  # Cost per row halves over this range; error grows < 1%.
_MAX_PREDICTOR_ROW_COUNT = 10_000
_MAX_COMPONENT_COUNT = 208  # Per ensemble; bounds the time per row.
_MAX_PROBABILITY_COUNT = 2_000_000  # Labels times components per ensemble.
# Numeric columns per block of a wide table.
_MAX_BLOCK_WIDTH = 100
_MIN_BLOCK_WIDTH = 16
_GAUSSIAN_BLOCK_WIDTH_LIMITS = 500, 300  # Maximum and minimum numeric columns per block.
_MAX_WIDE_ROWS_PER_COLUMN = 4
_MAX_LOO_CELL_COUNT = 200_000
_EM_ITERATION_COUNT = 8
_EM_BATCH_SIZE_RANGE = 300, 10_000  # Minimum and maximum rows per iteration on a subset.
_MAX_PREDICTION_CELL_COUNT = 2**18
_MAX_PREDICTION_ROW_COUNT = 1024


def choose_training_row_count(n_columns: int, max_kernels: int, for_predictor: bool) -> int:
    """Return the maximum number of training rows for a table of `n_columns`.

    The components and kernels evaluated per row are bounded, so more rows add time but
    little accuracy. With `for_predictor`, the other models use every row and the mixture
    of experts only handles missing values.
    """
    max_rows = _MAX_PREDICTOR_ROW_COUNT if for_predictor else _MAX_ROW_COUNT
    return max(min(max_rows, _MAX_CELL_COUNT // n_columns), _MIN_ROW_COUNT, max_kernels)


def choose_mixture_block_width(n_numeric: int) -> int:
    """Return how many of `n_numeric` columns one mixture models.

    The cost per row and component is cubic in the number of missing values, so a wide table
    is split into blocks. Just above the limit a block holds nearly all columns; for wider
    tables blocks shrink and the Gaussian expert dominates.
    """
    reduced_width = _MAX_BLOCK_WIDTH * (_MAX_BLOCK_WIDTH / max(n_numeric, 1)) ** 2
    return min(n_numeric, max(int(reduced_width), _MIN_BLOCK_WIDTH))


def choose_gaussian_block_width(n_numeric: int) -> int:
    """Return how many of `n_numeric` columns one Gaussian models.

    More than a few hundred inputs add little accuracy.
    """
    max_width, min_width = _GAUSSIAN_BLOCK_WIDTH_LIMITS
    return min(n_numeric, max(max_width**2 // max(n_numeric, 1), min_width))


def is_wide_table(n_rows: int, n_columns: int) -> bool:
    """Return whether to search for sparse regressions, which can then beat shrinkage."""
    return n_columns >= max(_MIN_BLOCK_WIDTH, n_rows / _MAX_WIDE_ROWS_PER_COLUMN)


def choose_indicator_count(n_rows: int) -> int:
    """Return the indicator limit of the Gaussian expert, excluding each column's first.

    The cost per row is cubic in its missing indicators, and for large `n_rows` the mixtures
    predict labels best.
    """
    return int(np.interp(n_rows, [3000, 10_000], [256, 128]))


def choose_shrinkage_row_count(n_numeric: int, n_dimensions: int) -> int:
    """Return the maximum number of observed rows on which the Gaussian's shrinkage is selected.

    An indicator counts less than a numeric column, since the other experts predict labels better.
    """
    return max(1500 + 30 * n_numeric, 25 * n_dimensions)


def choose_component_counts(n_rows: int, layout: Layout) -> np.ndarray:
    """Return the component count of each member; their sum is a multiple of the SIMD width.

    A component needs a few rows per column. Small mixtures are cheap, so more are fitted.
    """
    max_components = np.clip(
        _MAX_PROBABILITY_COUNT // max(layout.n_labels.sum(), 1), LANE_COUNT, _MAX_COMPONENT_COUNT
    )
    base_component_count = min(n_rows / (3.5 * len(layout.n_labels)), 0.8 * n_rows**0.5)
    n_members = (
        6
        if base_component_count <= 12
        else int(np.clip(max_components / (1.25 * base_component_count), 2, 4))
    )
    relative_sizes = np.linspace(0.5, 2, n_members) if n_members > 2 else np.array([1.0, 1.5])
    n_lanes = LANE_COUNT * np.clip(
        round(base_component_count * relative_sizes.sum() / LANE_COUNT),
        1,
        max_components // LANE_COUNT,
    )
    return np.diff(
        np.rint(np.r_[0, relative_sizes.cumsum()] * n_lanes / relative_sizes.sum())
    ).astype(np.int64)


def choose_covariance_pseudo_count(n_rows: int) -> float:
    """Return the pseudo-count that shrinks a component's covariance to its member's."""
    return 0.7 + 125 / (n_rows + 50)


def choose_mixture_ridge(n_rows: int, layout: Layout) -> float:
    """Return the ridge on component variances, which decreases with `n_rows` per column."""
    return float(1e-3 + 0.125 * min(layout.numeric_mask.sum() / n_rows, 1.0) ** 1.5)


def choose_em_batch_sizes(n_rows: int, n_numeric: int, missing_rate: float) -> list[int]:
    """Return the batch size of each EM iteration.

    Averaging members gains more than convergence, so the iterations use random subsets of
    `n_rows`, which are larger where the covariances of `n_numeric` columns need more rows. EM is
    slower at a high `missing_rate`. A table that nearly fits in one batch gets fewer iterations,
    to avoid overfitting.
    """
    fraction = np.interp(n_numeric, [12, 36], [0.3, 0.5])
    batch_size = int(np.clip(fraction * n_rows, *_EM_BATCH_SIZE_RANGE))
    n_batches = np.interp(
        n_rows / _EM_BATCH_SIZE_RANGE[0], [1, 1.7], [_EM_ITERATION_COUNT / 2, _EM_ITERATION_COUNT]
    )
    n_batches = round(n_batches * np.clip(0.7 / (1.01 - missing_rate), 1, 1.5) ** 2)
    return [batch_size] * (n_batches - 1) + [2 * batch_size]


def choose_refinement_count(n_rows: int) -> int:
    """Return the number of full-data EM iterations, which gain less for large `n_rows`."""
    return 3 - (n_rows > 5000) - (n_rows > 25_000)


def choose_visited_block_count(n_blocks: int, max_blocks: int) -> int:
    """Return how many of `n_blocks` a query visits: all, or above `max_blocks` the nearest.

    The count decreases gradually to a quarter of `max_blocks`, or an eighth for dense rows.
    """
    fraction = np.interp(n_blocks * LANE_COUNT, _LARGE_ROW_COUNT_RANGE, [1 / 4, 1 / 8])
    return min(n_blocks, max(int(max_blocks * fraction) + 1, max_blocks**3 // n_blocks**2))


def choose_neighbour_input_count(n_rows: int, n_columns: int) -> int:
    """Return the number of inputs of each column's neighbours; more need more `n_rows`."""
    return min(n_columns - 1, int(np.interp(n_rows, [400, 2000], [18, 32])))


def choose_descent_step_count(n_rows: int, n_columns: int) -> int:
    """Return the number of gradient steps that fit the neighbour costs.

    More steps would overfit for small `n_rows`. For `n_columns` of many hundreds, the
    Gaussian expert dominates.
    """
    n_steps = np.interp(n_rows, [100, 400, 3000, 30_000], [12, 30, 36, 120])
    return int(n_steps * np.interp(n_columns, [300, 1200], [1, 0.3]))


def choose_initial_total_costs(
    n_rows: int, n_columns: int, relative_errors: np.ndarray | float
) -> np.ndarray:
    """Return the sum of each column's initial neighbour costs, lower for small (sparse) `n_rows`.

    A column that other experts predict with small `relative_errors` needs narrow kernels, and an
    unpredictable one wide kernels. Starting near them saves gradient steps.
    """
    scale = 11 * np.sqrt(min(n_columns, _MAX_BLOCK_WIDTH)) * min(1, n_rows / 800) ** 0.45
    return np.full(n_columns, scale * np.maximum(1 - relative_errors, 0.12))


def choose_loo_row_count(n_skewed: int) -> int:
    """Return the row count for mean calibration; the sample includes the extreme rows."""
    return max(_MIN_ROW_COUNT, min(_MAX_LOO_CELL_COUNT // n_skewed, _MAX_ROW_COUNT // 2))


def choose_prediction_batch_size(layout: Layout) -> int:
    """Return the prediction batch size for rows that may query every label of `layout`."""
    cells_per_row = len(layout.n_labels) + layout.n_labels.sum()
    return int(np.clip(_MAX_PREDICTION_CELL_COUNT // cells_per_row, 16, _MAX_PREDICTION_ROW_COUNT))


def split_prediction_batches(query_mask: np.ndarray, n_labels: np.ndarray) -> list[slice]:
    """Split rows into batches whose predictions for `query_mask` fit in the CPU cache."""
    categorical_columns = np.flatnonzero(n_labels)
    min_cost = max(len(n_labels), _MAX_PREDICTION_CELL_COUNT // _MAX_PREDICTION_ROW_COUNT)
    costs = np.maximum(query_mask[:, categorical_columns] @ n_labels[categorical_columns], min_cost)
    batch_indices = (costs.cumsum() - costs) // _MAX_PREDICTION_CELL_COUNT
    boundaries = [0, *(np.flatnonzero(np.diff(batch_indices)) + 1).tolist(), len(query_mask)]
    return [slice(*pair) for pair in pairwise(boundaries)]
