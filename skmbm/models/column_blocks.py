"""Expert for a wide table, composed of one expert per block of related columns."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from skmbm._runtime.random import derive_seeds
from skmbm.models.base import JointExpert, TrainingRows
from skmbm.models.conditional import ColumnPrediction
from skmbm.models.moments import Moments
from skmbm.table.layout import Layout


class ColumnBlock(NamedTuple):
    """The sorted input columns of one block's expert, and the subset that it predicts."""

    columns: np.ndarray
    output_mask: np.ndarray  # boolean mask over `columns`


def choose_column_blocks(
    associations: np.ndarray, layout: Layout, n_numeric: int
) -> list[ColumnBlock]:
    """Cluster numeric columns into blocks, each padded to `n_numeric` with its nearest columns.

    Every block has all categorical columns as inputs. A categorical column is predicted
    by the block with which it has the largest entry in `associations`.
    """
    numeric_columns = np.flatnonzero(layout.numeric_mask)
    categorical_columns = np.flatnonzero(~layout.numeric_mask)
    distances = squareform(
        1 - np.minimum(associations[np.ix_(numeric_columns, numeric_columns)], 1), checks=False
    )
    order = numeric_columns[hierarchy.leaves_list(hierarchy.linkage(distances, "average"))]
    groups = np.array_split(order, -(-len(numeric_columns) // n_numeric))
    similarity = np.array([associations[group_columns].max(axis=0) for group_columns in groups])
    block_of_categorical = similarity[:, categorical_columns].argmax(axis=0)
    blocks = []
    for index, group_columns in enumerate(groups):
        similarity[index, group_columns] = np.inf
        input_columns = numeric_columns[
            np.argsort(-similarity[index, numeric_columns], kind="stable")[:n_numeric]
        ]
        columns = np.union1d(input_columns, categorical_columns)
        blocks.append(
            ColumnBlock(
                columns,
                np.isin(
                    columns, [*group_columns, *categorical_columns[block_of_categorical == index]]
                ),
            )
        )
    return blocks


@dataclass(frozen=True)
class PartitionedExpert(JointExpert):
    """Expert that delegates each column to the expert of its block.

    Attributes
    ----------
    layout : Layout
    blocks : tuple of ColumnBlock
    block_experts : tuple of JointExpert
    """

    layout: Layout
    blocks: tuple[ColumnBlock, ...]
    block_experts: tuple[JointExpert, ...]

    @property
    def min_variance(self) -> float:
        """The minimum variance of the block experts."""
        return self.block_experts[0].min_variance

    def predict_moments(self, rows: np.ndarray, query_mask: np.ndarray) -> Moments:
        """Return the moments of the missing cells in `query_mask`, given the observed `rows`."""
        result = Moments.from_query_mask(query_mask, self.layout)
        for columns, block_query_mask, expert in self._select_queried_blocks(query_mask):
            _add_block_moments(
                result,
                expert.predict_moments(rows.take(columns, 1), block_query_mask),
                block_query_mask,
                columns,
                self.layout,
            )
        return result

    def predict_loo(self, training_rows: TrainingRows, query_mask: np.ndarray) -> Moments:
        """Return leave-one-out moments of the numeric `query_mask` cells of `training_rows`."""
        result = Moments.from_query_mask(query_mask, self.layout)
        for columns, block_query_mask, expert in self._select_queried_blocks(query_mask):
            block_moments = expert.predict_loo(
                training_rows._replace(rows=training_rows.rows.take(columns, 1)), block_query_mask
            )
            _add_block_moments(result, block_moments, block_query_mask, columns, self.layout)
        return result

    def predict_distribution(self, rows: np.ndarray, column_index: int) -> ColumnPrediction:
        """Return the distribution of `column_index`, which must be missing in all `rows`."""
        ((columns, block_query_mask, expert),) = self._select_queried_blocks(
            np.arange(rows.shape[1])[None] == column_index
        )
        return expert.predict_distribution(rows.take(columns, 1), int(block_query_mask.argmax()))

    def sample_completions(self, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Sample (rows, draws, columns) completions, each block given the previous blocks."""
        states = np.repeat(rows, seeds.shape[1], axis=0)
        for index, ((columns, _), expert) in enumerate(
            zip(self.blocks, self.block_experts, strict=True)
        ):
            block_seeds = derive_seeds(seeds.reshape(-1, 1), index)
            states[:, columns] = expert.sample_completions(states.take(columns, 1), block_seeds)[
                :, 0
            ]
        return states.reshape(*seeds.shape, rows.shape[1])

    def scale_variances(self, factors: np.ndarray) -> Self:
        """Return a copy whose block experts are scaled by the per-column `factors`."""
        pairs = zip(self.blocks, self.block_experts, strict=True)
        return replace(
            self,
            block_experts=tuple(expert.scale_variances(factors[b.columns]) for b, expert in pairs),
        )

    def _select_queried_blocks(
        self, query_mask: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray, JointExpert]]:
        return [
            (columns, block_query_mask, expert)
            for (columns, output_mask), expert in zip(self.blocks, self.block_experts, strict=True)
            if (block_query_mask := query_mask.take(columns, 1) & output_mask).any()
        ]


def _add_block_moments(
    result: Moments,
    block_moments: Moments,
    block_query_mask: np.ndarray,
    columns: np.ndarray,
    layout: Layout,
) -> None:
    masked_moments = block_moments._replace(
        means=block_moments.means * block_query_mask,
        variances=block_moments.variances * block_query_mask,
    )
    result.add_columns(masked_moments, columns, layout)
