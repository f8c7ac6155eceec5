"""Kernels that plan one row of a discrete network: sampling groups and their count indices."""

from typing import NamedTuple

import numpy as np

from skmbm._runtime.jit import allocating_kernel
from skmbm.evidence.ancestors import BARREN, OBSERVED, activate_ancestors
from skmbm.evidence.model import FlatFamilies, FlatGraph


class CountGraph(NamedTuple):
    """`FlatFamilies` indexing a count vector: the cell counts, then the multinomial totals.

    Variable ``v`` and its parents are ``members[family_starts[v]:family_starts[v + 1]]``.
    Their states select the counts ``origins[:, v] + strides[:, member_range] @ states``: a
    cell and its multinomial.
    """

    n_states: np.ndarray
    order: np.ndarray
    family_starts: np.ndarray
    members: np.ndarray
    strides: np.ndarray
    origins: np.ndarray
    prior: np.ndarray


class RowPlan(NamedTuple):
    """Per variable: observed state, group, stride in the group's joint state, unobserved index."""

    observed_states: np.ndarray
    groups: np.ndarray
    joint_strides: np.ndarray
    unobserved_indices: np.ndarray


class CountIndices(NamedTuple):
    """Family ``f`` has the count indices ``by_state[f, :, state] + by_particle[f, :, particle]``.

    `is_particle_invariant[f]` is true if no other group has a member in the family, so that
    `by_particle[f]` is zero.
    """

    by_state: np.ndarray
    by_particle: np.ndarray
    is_particle_invariant: np.ndarray


def build_count_graph(layout: FlatGraph, prior: np.ndarray) -> CountGraph:
    """Return the `CountGraph` of `layout`, with `prior` extended by its multinomial totals."""
    families = FlatFamilies.from_graph(layout)
    child_state_counts = np.repeat(families.n_states, np.diff(families.starts))
    first_cells = families.table_starts[:-1]
    total_strides = families.strides // child_state_counts
    total_strides[families.starts[1:] - 1] = 0  # The child's state does not change the multinomial.
    return CountGraph(
        n_states=families.n_states,
        order=families.order,
        family_starts=families.starts,
        members=families.members,
        strides=np.array([families.strides, total_strides]),
        origins=np.array([first_cells, layout.n_cells + layout.multinomials[first_cells]]),
        prior=np.concatenate([prior, layout.sum_by_multinomial(prior)]),
    )


@allocating_kernel
def group_unobserved_variables(
    graph: CountGraph, observed_states: np.ndarray, max_states: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each variable's group, each group's joint state count, and the joint strides.

    Groups are numbered in topological order, and merged up to `max_states` joint states. An
    unobserved variable with no observed descendant is barren and is marginalised exactly.
    """
    order = graph.order
    starts = graph.family_starts
    members = graph.members
    groups = np.empty_like(order)
    group_sizes = np.zeros_like(order)
    joint_strides = np.ones_like(order)
    for variable in range(len(order)):
        groups[variable] = OBSERVED if observed_states[variable] >= 0 else BARREN
    activate_ancestors(order, starts, members, groups)
    for rank, variable in enumerate(order):
        if groups[variable] == BARREN:
            continue
        if groups[variable] != OBSERVED:
            groups[variable] = rank
            group_sizes[rank] = graph.n_states[variable]
        last_group = OBSERVED
        for member_index in range(starts[variable], starts[variable + 1]):
            group = groups[members[member_index]]
            if group in (OBSERVED, last_group):
                continue
            if (
                last_group != OBSERVED
                and group_sizes[last_group] * group_sizes[group] <= max_states
            ):
                group, merged_group = min(last_group, group), max(last_group, group)
                for other in order[: rank + 1]:
                    if groups[other] == merged_group:
                        groups[other] = group
                        joint_strides[other] *= group_sizes[group]
                group_sizes[group] *= group_sizes[merged_group]
                group_sizes[merged_group] = 0
            last_group = group
    return groups, group_sizes, joint_strides


@allocating_kernel
def find_families(graph: CountGraph, groups: np.ndarray, group: int, is_new: bool) -> np.ndarray:
    """Return the families with a member in `group`; if `is_new`, only those that it completes."""
    starts = graph.family_starts
    members = graph.members
    families = np.empty_like(groups)
    n_families = 0
    for variable in range(len(groups)):
        last_group = OBSERVED
        has_group_member = False
        for member_index in range(starts[variable], starts[variable + 1]):
            last_group = max(last_group, groups[members[member_index]])
            has_group_member |= groups[members[member_index]] == group
        if groups[variable] != BARREN and (last_group == group if is_new else has_group_member):
            families[n_families] = variable
            n_families += 1
    return families[:n_families]


@allocating_kernel
def compute_count_indices(
    graph: CountGraph,
    unobserved_states: np.ndarray,
    row_plan: RowPlan,
    families: np.ndarray,
    group: int,
    n_joint_states: int,
) -> CountIndices:
    """Return the count indices that each joint state of `group` selects in each of `families`."""
    by_state = np.empty((len(families), 2, n_joint_states), np.int32)
    by_particle = np.empty((len(families), 2, unobserved_states.shape[1]), np.int32)
    is_particle_invariant = np.empty(len(families), np.bool_)
    for f, family in enumerate(families):
        for count_type in range(2):
            origin = graph.origins[count_type, family]
            is_particle_invariant[f] = True
            for state in range(n_joint_states):
                by_state[f, count_type, state] = 0
            for p in range(unobserved_states.shape[1]):
                by_particle[f, count_type, p] = 0
            for member_index in range(graph.family_starts[family], graph.family_starts[family + 1]):
                member = graph.members[member_index]
                stride = graph.strides[count_type, member_index]
                if row_plan.groups[member] == OBSERVED:
                    origin += stride * row_plan.observed_states[member]
                elif row_plan.groups[member] == group:
                    joint_stride = row_plan.joint_strides[member]
                    size = graph.n_states[member]
                    for state in range(n_joint_states):
                        by_state[f, count_type, state] += stride * (state // joint_stride % size)
                else:
                    is_particle_invariant[f] = False
                    unobserved_index = row_plan.unobserved_indices[member]
                    for p in range(unobserved_states.shape[1]):
                        by_particle[f, count_type, p] += (
                            stride * unobserved_states[unobserved_index, p]
                        )
            for state in range(n_joint_states):
                by_state[f, count_type, state] += origin
    return CountIndices(by_state, by_particle, is_particle_invariant)
