import numpy as np
import pytest

from skmbm.evidence import FlatFamilies, FlatGraph, find_distinct_rows, repeat_rows


@pytest.mark.parametrize("max_state", [1, 255, 70_000])
def test_duplicate_rows_are_merged_with_summed_weights(max_state):
    codes = np.array([[max_state, -1], [0, 0], [max_state, -1], [-1, -1]])
    first_indices, weights = find_distinct_rows(codes, np.array([0.5, 1, 2, 4]))
    assert dict(zip(first_indices, weights, strict=True)) == {0: 2.5, 1: 1, 3: 4}
    first_indices, weights = find_distinct_rows(np.asfortranarray(codes))
    assert sorted(repeat_rows(codes[first_indices], weights, "it").tolist()) == sorted(
        codes.tolist()
    )


@pytest.mark.parametrize(("weight", "message"), [(0.5, "whole numbers"), (1e12, "limit")])
def test_repeat_rows_rejects_fractional_and_huge_weights(weight, message):
    with pytest.raises(ValueError, match=message):
        repeat_rows(np.zeros((1, 2)), np.array([weight]), "it")


def test_families_select_the_cells_of_their_tables():
    families = FlatFamilies.from_graph(FlatGraph([2, 3, 4], [(2, 1), (), (1,)]))
    assert families.order.tolist() == [1, 2, 0]
    assert families.members.tolist() == [2, 1, 0, 1, 1, 2]
    assert families.strides.tolist() == [6, 2, 1, 1, 4, 1]
