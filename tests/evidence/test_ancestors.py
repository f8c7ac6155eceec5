"""The ancestors of marked nodes."""

import numpy as np
from numpy.testing import assert_array_equal

from skmbm.evidence.ancestors import mark_ancestors


def test_marked_ancestors_match_the_transitive_closure():
    rng = np.random.default_rng(0)
    order = rng.permutation(9)
    adjacency = np.tril(rng.random((9, 9)) < 0.25, -1)[np.ix_(order, order)]
    closure = np.linalg.matrix_power(adjacency | np.eye(9, dtype=bool), 9)
    marked = rng.random((40, 9)) < 0.2
    parents = [np.flatnonzero(row).tolist() for row in adjacency]
    assert_array_equal(mark_ancestors(marked, parents), marked @ closure)
