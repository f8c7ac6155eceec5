"""Conditionals whose Gibbs chains have closed-form stationary distributions."""

import itertools
from functools import reduce

import numpy as np

from skmbm.distributions import GaussianMixtures
from skmbm.models.conditional import Conditional


class LinearConditional(Conditional):
    n_labels = 0

    def __init__(self, column, slopes, scale):
        self.column = column
        self.slopes = np.array(slopes, float)
        self.scale = scale
        self.inputs = np.flatnonzero(self.slopes)

    def predict_distribution(self, states):
        means = states[:, self.inputs] @ self.slopes[self.inputs, None]
        return GaussianMixtures(np.ones_like(means), means, np.array(self.scale))


def build_gaussian_conditionals(covariance):
    precision = np.linalg.inv(covariance)
    return [
        LinearConditional(j, np.eye(len(row))[j] - row / row[j], row[j] ** -0.5)
        for j, row in enumerate(precision)
    ]


class TabularConditional(Conditional):
    """One column's conditional under a joint table of probabilities."""

    def __init__(self, column, joint):
        self.column = column
        self.n_labels = joint.shape[column]
        self.inputs = np.delete(np.arange(joint.ndim), column)
        self.table = np.moveaxis(joint / joint.sum(axis=column, keepdims=True), column, -1)

    def predict_distribution(self, states):
        return self.table[tuple(states[:, self.inputs].astype(int).T)]


def enumerate_states(shape):
    return np.array(list(itertools.product(*map(range, shape))), float)


def build_transition_matrix(conditional, shape):
    """Return the transition matrix of one update, over the states in C order."""
    states = enumerate_states(shape)
    input_values = states[:, conditional.inputs]
    probabilities = conditional.predict_distribution(states)[
        :, states[:, conditional.column].astype(int)
    ]
    return probabilities * (input_values[:, None] == input_values).all(axis=2)


def build_sweep_matrix(conditionals, shape):
    return reduce(
        np.matmul, [build_transition_matrix(conditional, shape) for conditional in conditionals]
    )


def compute_stationary_distribution(matrix):
    return np.linalg.matrix_power(matrix, 4096)[0]


def count_states(states, shape):
    state_indices = np.ravel_multi_index(states.reshape(-1, len(shape)).astype(int).T, shape)
    return np.bincount(state_indices, minlength=np.prod(shape))
