"""The distinct rows of a table (response patterns), and the E step over them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from skmbm._runtime.cancellation import CancellationToken
from skmbm._runtime.parallel import split_row_batches, split_row_blocks
from skmbm._runtime.simd import LANE_COUNT
from skmbm.evidence import find_distinct_rows
from skmbm.latent import kernels
from skmbm.latent.kernels import BLOCK_ROW_COUNT
from skmbm.latent.normals import ClassMoments
from skmbm.models.categorical import compute_label_offsets, encode_label_slots
from skmbm.numerics.resampling import count_systematic_samples

_MAX_JOINT_STATE_COUNT = 256  # Their lookup table fits in the L1 cache.
_MIN_ROWS_PER_JOINT_STATE = 8  # With fewer, building the lookup table costs more than it saves.


class LatentEStepResult(NamedTuple):
    """The result of an E step. The first axis of `log_likelihoods` indexes the models."""

    log_likelihoods: np.ndarray
    counts: np.ndarray
    moments: ClassMoments


class JointLabelEncoding(NamedTuple):
    """Adjacent label columns encoded as one joint state, so that they need one lookup.

    `membership` has a row for each joint state, with a 1 for each slot that it contains.
    """

    states: np.ndarray
    membership: csr_array

    @classmethod
    def from_slots(cls, slots: np.ndarray, offsets: np.ndarray) -> Self:
        """Merge adjacent columns of `slots` while that reduces the cost of an E step."""
        max_state_count = min(_MAX_JOINT_STATE_COUNT, len(slots) // _MIN_ROWS_PER_JOINT_STATE)
        n_labels = np.diff(offsets)
        state_counts = n_labels + (slots < 0).any(axis=0)  # Missing is a column's last state.
        groups: list[list[int]] = [[0]]
        for column in range(1, len(state_counts)):
            if (
                column > 1
                and state_counts[groups[-1]].prod() * state_counts[column] <= max_state_count
            ):
                groups[-1].append(column)
            else:
                groups.append([column])
        states = []
        joint_states = []
        member_slots = []
        n_states = 0
        for group in groups:
            shape = state_counts[group]
            group_slots = slots[:, group]
            strides = shape.prod() // shape.cumprod()
            states.append(
                n_states
                + np.where(group_slots < 0, shape - 1, group_slots - offsets[group]) @ strides
            )
            codes = np.arange(shape.prod())[:, None] // strides % shape
            is_member = codes < n_labels[group]
            joint_states.append(n_states + np.nonzero(is_member)[0])
            member_slots.append((codes + offsets[group])[is_member])
            n_states += len(codes)
        entries = np.concatenate(joint_states), np.concatenate(member_slots)
        membership = csr_array((np.ones(len(entries[0])), entries), shape=(n_states, offsets[-1]))
        return cls(np.column_stack(states)[:, 1:], membership)


def to_slots(codes: np.ndarray, n_labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots of label codes (NaN where missing) and the offsets, column 0 included."""
    offsets = compute_label_offsets(np.concatenate([[1], n_labels]))
    slots = np.zeros((len(codes), len(offsets) - 1), dtype=np.int32)
    for block in split_row_blocks(len(codes), 4096):  # Small blocks stay in the CPU cache.
        slots[block, 1:] = encode_label_slots(codes[block], offsets[1:])
    return slots, offsets


def split_parameter_table(
    parameter_table: np.ndarray, n_measurements: int
) -> tuple[np.ndarray, ...]:
    """Return views of the probabilities, means and standard deviations in `parameter_table`."""
    mean_start = len(parameter_table) - 2 * n_measurements
    std_start = len(parameter_table) - n_measurements
    return (
        parameter_table[:mean_start],
        parameter_table[mean_start:std_start],
        parameter_table[std_start:],
    )


@dataclass(frozen=True)
class ResponsePatterns:
    """Distinct rows with an observed value, and the total weight of each one's duplicates.

    `values` are the standardised measurements, and `min_std` the lower bound of each one's
    standard deviation.
    """

    slots: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    min_std: np.ndarray

    @classmethod
    def from_rows(
        cls,
        codes: np.ndarray,
        n_labels: np.ndarray,
        values: np.ndarray | None = None,
        min_std: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> Self:
        """Collect the patterns of label codes and measurements, both NaN where missing."""
        slots, offsets = to_slots(codes, n_labels)
        values = np.empty((len(slots), 0)) if values is None else np.ascontiguousarray(values)
        first_indices, pattern_weights = find_distinct_rows(
            np.hstack([slots, values.view(np.uint16)]), weights
        )
        # EM's initialisations use this order, which is invariant to renaming labels.
        order = np.lexsort((first_indices, *values[first_indices, :1].T))
        has_observed = (slots.max(axis=1) > 0) | ~np.isnan(values).all(axis=1)
        order = order[has_observed[first_indices[order]] & (pattern_weights[order] > 0)]
        min_std = np.zeros(values.shape[1]) if min_std is None else min_std
        return cls(
            slots[first_indices[order]],
            values[first_indices[order]],
            pattern_weights[order],
            offsets,
            min_std,
        )

    @property
    def n_measurements(self) -> int:
        """The number of columns that are normal within each class."""
        return self.values.shape[1]

    @property
    def n_rows(self) -> float:
        """The total weight of the rows."""
        return float(self.weights.sum())

    @property
    def e_step_cost(self) -> int:
        """The cost of one class's E step, in lookups. An exponential costs about three."""
        states, values, weights, _ = self._blocks
        return states.size + values.size + 3 * weights.size

    def sample_systematic(self, n_rows: int, rng: np.random.Generator) -> Self:
        """Return a systematic sample of `n_rows` rows, with the same total weight."""
        order = rng.permutation(len(self.weights))
        spacing = self.n_rows / n_rows
        sample_counts = count_systematic_samples(self.weights[order], n_rows, 0.5)
        sampled_indices = order[sample_counts > 0]
        pattern_weights = sample_counts[sample_counts > 0] * spacing
        return replace(
            self,
            slots=self.slots[sampled_indices],
            values=self.values[sampled_indices],
            weights=pattern_weights,
        )

    def rank_slots_by_occurrence(self) -> np.ndarray:
        """Rank the slots by column, then by the first row that holds them."""
        n_slots = self.offsets[-1]
        rows = np.arange(len(self.slots))
        # Missing values index the extra last entry.
        first_indices = np.full(n_slots + 1, len(rows))
        for column in self.slots.T:
            np.minimum.at(first_indices, column, rows)
        columns = np.searchsorted(self.offsets, np.arange(n_slots), side="right")
        return np.argsort(np.lexsort((first_indices[:-1], columns)))

    def run_e_step(
        self, parameter_tables: np.ndarray, cancellation: CancellationToken | None = None
    ) -> LatentEStepResult:
        """Run an E step for each of `parameter_tables`, of shape (entries, models, classes)."""
        states, values, weights, membership = self._blocks
        probabilities, means, std_devs = split_parameter_table(
            parameter_tables, self.n_measurements
        )
        log_joint = membership @ np.log(probabilities).reshape(len(probabilities), -1)
        parameters = _move_first_axis_last(
            log_joint.reshape(-1, *parameter_tables.shape[1:]), means, std_devs
        )
        log_likelihoods = np.zeros(parameter_tables.shape[1])
        counts = np.zeros(parameters[0].shape)
        moment_sums = np.zeros((3, *parameters[1].shape))
        for batch in _split_into_batches(len(states), self.e_step_cost * parameter_tables[0].size):
            if cancellation is not None:
                cancellation.raise_if_cancelled()
            kernels.accumulate_statistics(
                *parameters,
                states[batch],
                values[batch],
                weights[batch],
                log_likelihoods,
                counts,
                moment_sums,
            )
        slot_counts = (
            self._membership_transposed @ counts.reshape(parameter_tables[0].size, -1).T
        ).reshape(probabilities.shape)
        return LatentEStepResult(
            log_likelihoods,
            slot_counts,
            ClassMoments.from_sums(moment_sums.transpose(0, 3, 1, 2), means),
        )

    def compute_posteriors(self, parameter_table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each pattern's class probabilities and its log likelihood."""
        return compute_posteriors(parameter_table, self.slots, self.values)

    @cached_property
    def _membership_transposed(self) -> csr_array:
        return self._blocks[-1].T.tocsr()

    @cached_property
    def _blocks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, csr_array]:
        states, membership = JointLabelEncoding.from_slots(self.slots, self.offsets)
        weights = _to_row_blocks(self.weights[:, None], np.float64).reshape(-1, BLOCK_ROW_COUNT)
        return (
            _to_row_blocks(states, np.uint32),
            _to_row_blocks(self.values, np.float64),
            weights,
            membership,
        )


def compute_posteriors(
    parameter_table: np.ndarray, slots: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's class probabilities and its log likelihood."""
    probabilities, means, std_devs = split_parameter_table(parameter_table, values.shape[1])
    n_rows = len(slots)
    n_classes = parameter_table.shape[1]
    # Missing values index the zeros.
    log_table = np.vstack([np.log(probabilities), np.zeros(n_classes)])
    parameters = _move_first_axis_last(log_table, means, std_devs)
    states = _to_row_blocks(slots[:, 1:] % len(log_table), np.uint32)
    blocks = _to_row_blocks(values, np.float64)
    responsibilities = np.empty((len(states), n_classes, BLOCK_ROW_COUNT))
    log_likelihoods = np.empty((len(states), BLOCK_ROW_COUNT))
    for batch in _split_into_batches(len(states), (states.size + blocks.size) * n_classes):
        kernels.classify_blocks(
            *parameters,
            states[batch],
            blocks[batch],
            responsibilities[batch],
            log_likelihoods[batch],
        )
    row_posteriors = np.ascontiguousarray(responsibilities.swapaxes(1, 2)).reshape(-1, n_classes)
    return row_posteriors[:n_rows], log_likelihoods.ravel()[:n_rows]


def _move_first_axis_last(*arrays: np.ndarray) -> list[np.ndarray]:
    """Move the first axis last, in new arrays of the one type that the kernels compile for."""
    return [array.transpose(*range(1, array.ndim), 0).copy() for array in arrays]


def _to_row_blocks(matrix: np.ndarray, dtype: type) -> np.ndarray:
    """Rearrange (rows, columns) as (blocks, columns, rows), padded with zeros."""
    n_blocks = -(-len(matrix) // BLOCK_ROW_COUNT)
    padded: np.ndarray = np.zeros((n_blocks * BLOCK_ROW_COUNT, matrix.shape[1]), dtype)
    padded[: len(matrix)] = matrix
    return padded.reshape(n_blocks, BLOCK_ROW_COUNT, matrix.shape[1]).swapaxes(1, 2).copy()


def _split_into_batches(n_blocks: int, cost: int) -> list[slice]:
    """Split `n_blocks`, whose total `cost` is in lookups, into calls of the vectorised kernels."""
    return split_row_batches(n_blocks, cost // (max(n_blocks, 1) * LANE_COUNT))
