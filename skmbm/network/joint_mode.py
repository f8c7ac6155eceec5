"""The jointly most probable labels of each row, by beam search.

Marginal modes can form an impossible combination, such as a town outside its region. Missing
labels that observed nodes separate are independent, so each connected component of them is
searched alone. Hidden nodes and missing numbers are marginalised.
"""

from collections.abc import Callable
from functools import partial
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from skmbm._runtime.parallel import Workers, split_row_batches
from skmbm.network.gibbs import NetworkGibbsSampler
from skmbm.network.models import NetworkModel
from skmbm.network.nodes import NodeNetwork

_BEAM_WIDTH = 16  # Also the largest ratio of probabilities between two hypotheses that are kept.

# Maps rows and a node that is missing in all of them to the probability of each state.
type ProbabilityPredictor = Callable[[np.ndarray, int], np.ndarray]


def find_joint_modes(
    model: NetworkModel,
    X: np.ndarray,
    X_imputed: np.ndarray,
    sampler: NetworkGibbsSampler,
    workers: Workers,
) -> np.ndarray:
    """Return `X_imputed`, the completed first columns of `X`, with joint for marginal modes."""
    network = model.nodes
    predict_proba = partial(
        model.predict_proba, sampler=sampler, workers=workers, rows=slice(0, None)
    )
    X_imputed = X_imputed.copy()
    is_label = (network.n_states > 1) & (np.arange(X.shape[1]) < X_imputed.shape[1])
    row_indices = np.flatnonzero((np.isnan(X) & is_label).sum(axis=1) > 1)
    if not len(row_indices):
        return X_imputed
    cells_per_row = _BEAM_WIDTH * (X.shape[1] + network.n_states.max())
    for batch in split_row_batches(len(row_indices), cells_per_row):
        rows = row_indices[batch]
        component_rows, query_mask = _find_dependent_labels(network, np.isnan(X[rows]), is_label)
        modes = _run_beam_search(X[rows[component_rows]], query_mask, predict_proba)
        components, nodes = np.nonzero(query_mask)
        X_imputed[rows[component_rows[components]], nodes] = modes[query_mask]
    return X_imputed


def _find_dependent_labels(
    network: NodeNetwork, missing_mask: np.ndarray, is_label: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row index and label mask of each moral graph component with several labels."""
    families = ((*parents, node) for node, parents in enumerate(network.parents))
    edges = np.array([pair for family in families for pair in combinations(family, 2)], np.intp)
    edges = edges.reshape(-1, 2)
    rows, edge_indices = np.nonzero(missing_mask[:, edges].all(axis=2))
    cell_pairs = rows * missing_mask.shape[1] + edges[edge_indices].T
    graph = sparse.coo_array((np.ones(len(rows)), tuple(cell_pairs)), (missing_mask.size,) * 2)
    component_ids = connected_components(graph, directed=False)[1].reshape(missing_mask.shape)
    label_mask = missing_mask & is_label
    ids, first_cells, label_counts = np.unique(
        component_ids[label_mask], return_index=True, return_counts=True
    )
    component_rows = np.nonzero(label_mask)[0][first_cells[label_counts > 1]]
    is_member = component_ids[component_rows] == ids[label_counts > 1, None]
    return component_rows, is_member & is_label


def _run_beam_search(
    X: np.ndarray, query_mask: np.ndarray, predict_proba: ProbabilityPredictor
) -> np.ndarray:
    """Return `X` with the most probable combination found for each row's `query_mask` cells."""
    # Hypotheses are sorted by row, and within a row by decreasing probability.
    hypotheses = X
    rows = np.arange(len(X))
    probabilities = np.ones(len(X))  # relative to the row's best hypothesis
    for node in np.flatnonzero(query_mask.any(axis=0)).tolist():
        is_queried = query_mask[rows, node]
        conditionals = predict_proba(hypotheses[is_queried], node)
        extensions = np.zeros((len(rows), conditionals.shape[1]))
        extensions[:, 0] = 1  # A hypothesis that is not queried has one extension: itself.
        extensions[is_queried] = conditionals
        extensions *= probabilities[:, None]
        row_starts = rows.searchsorted(np.arange(len(X)))
        extensions /= np.maximum.reduceat(extensions.max(axis=1), row_starts)[rows, None]
        sources, states = np.nonzero(extensions * _BEAM_WIDTH >= 1)
        order = np.lexsort((-extensions[sources, states], rows[sources]))
        sorted_rows = rows[sources[order]]
        order = order[np.arange(len(order)) - sorted_rows.searchsorted(sorted_rows) < _BEAM_WIDTH]
        sources = sources[order]
        states = states[order]
        hypotheses = hypotheses[sources]
        hypotheses[:, node] = np.where(is_queried[sources], states, hypotheses[:, node])
        probabilities = extensions[sources, states]
        rows = rows[sources]
    return hypotheses[rows.searchsorted(np.arange(len(X)))]
