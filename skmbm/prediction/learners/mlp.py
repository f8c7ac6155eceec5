"""Small MLPs, which fit the smooth and oblique relations that trees only approximate."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from skmbm._runtime.parallel import split_row_blocks
from skmbm.numerics.optimize import Adam
from skmbm.prediction import defaults
from skmbm.prediction.learners.base import CrossFit, LearnerDataset, LearnerFeatures
from skmbm.prediction.learners.matmul import multiply_padded, pad_to_lanes, rectify_in_place

# Hidden layer sizes and learning rate. Classification benefits from depth, regression from width.
_REGRESSION_CONFIG = ((96, 32), 0.015)
_CLASSIFICATION_CONFIG = ((48, 32, 32), 0.025)
_WARMUP_STEP_COUNT = 10
# Both penalties are priors, so they are scaled by the noise fraction.
_WEIGHT_DECAY = 0.6
_GAIN_L1_PENALTY = 1.2  # On an input's gain; multiplied by sqrt(n_features).
_GAIN_RATE_MULTIPLIER = 3.0
_AVERAGING_FRACTION = 0.1  # Window of the weight average, as a fraction of the steps so far.
_VALIDATION_COUNT = 12
_VALIDATION_BATCH_SIZE = 512  # Rows whose activations stay in the cache.
_N_ITER_NO_CHANGE = 3


@dataclass(frozen=True)
class MLP:
    """A multilayer perceptron with rectified linear units.

    Attributes
    ----------
    features : ndarray
        The indices of its input features.
    weights, biases : tuple of ndarray
        One per layer. The weights are padded by `pad_to_lanes`.
    """

    features: np.ndarray
    weights: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]

    def predict_scores(self, inputs: LearnerFeatures) -> np.ndarray:
        """Return (rows, outputs) scores."""
        activations = inputs.values[:, self.features]
        for layer, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            if layer:
                rectify_in_place(activations)
            activations = multiply_padded(activations, weights)[:, : biases.shape[1]]
            activations += biases
        return activations


class MLPParameters:
    """Views of one parameter vector, with one network per fold model on the first axis.

    Each input is multiplied by a gain, so that an L1 penalty can remove irrelevant ones.
    """

    def __init__(
        self, n_fold_models: int, layer_sizes: tuple[int, ...], dtype: type = np.float32
    ) -> None:
        shapes = [
            (1, layer_sizes[0]),
            *pairwise(layer_sizes),
            *((1, layer_size) for layer_size in layer_sizes[1:]),
        ]
        stop_indices = np.cumsum([n_fold_models * rows * columns for rows, columns in shapes])
        self.vector: np.ndarray = np.zeros(stop_indices[-1], dtype)
        segments = zip(np.split(self.vector, stop_indices[:-1]), shapes, strict=True)
        self.gains, *views = (segment.reshape(n_fold_models, *shape) for segment, shape in segments)
        self.weights = views[: len(layer_sizes) - 1]
        self.biases = views[len(layer_sizes) - 1 :]

    def forward(self, rows: np.ndarray, models: int | slice = slice(None)) -> list[np.ndarray]:
        """Return all layers' activations for (`models`, rows, inputs), the scores last."""
        activations = [rows * self.gains[models]]
        for weights, biases in zip(self.weights, self.biases, strict=True):
            if len(activations) > 1:
                rectify_in_place(activations[-1])
            activations.append(activations[-1] @ weights[models])
            activations[-1] += biases[models]
        return activations

    def backward(
        self,
        rows: np.ndarray,
        activations: list[np.ndarray],
        errors: np.ndarray,
        out: MLPParameters,
    ) -> None:
        """Write the parameter gradient to `out`, given the score gradient `errors`."""
        ones = np.ones((1, rows.shape[1]), rows.dtype)
        for layer in range(len(self.weights) - 1, 0, -1):
            np.matmul(activations[layer].swapaxes(1, 2), errors, out=out.weights[layer])
            np.matmul(ones, errors, out=out.biases[layer])
            transposed_weights = np.ascontiguousarray(self.weights[layer].swapaxes(1, 2))
            errors = (
                errors * transposed_weights
                if transposed_weights.shape[1] == 1
                else errors @ transposed_weights
            )
            errors *= activations[layer] > 0
        np.matmul(ones, errors, out=out.biases[0])
        unscaled_gradient = rows.swapaxes(1, 2) @ errors
        np.multiply(unscaled_gradient, self.gains.swapaxes(1, 2), out=out.weights[0])
        out.gains[:, 0] = np.einsum("dij,dij->di", unscaled_gradient, self.weights[0])

    def extract_mlp(self, model_index: int, features: np.ndarray) -> MLP:
        """Return a copy of the network at `model_index`."""
        first_layer, *other_layers = (weights[model_index] for weights in self.weights)
        biases = tuple(biases[model_index].copy() for biases in self.biases)
        layers = tuple(map(pad_to_lanes, (first_layer * self.gains[model_index].T, *other_layers)))
        return MLP(features, layers, biases)


class _MLPTrainer:
    """Adam with weight decay on all fold models, with a running average of the weights."""

    def __init__(
        self, dataset: LearnerDataset, features: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.dataset = dataset
        self.rng = rng
        self.noise_fraction = 1.0
        self.rows = dataset.inputs.values.take(features, axis=1)
        hidden_sizes, self.learning_rate = (
            _CLASSIFICATION_CONFIG if dataset.loss.n_labels else _REGRESSION_CONFIG
        )
        shape = dataset.n_fold_models, (len(features), *hidden_sizes, dataset.y_true.shape[1])
        self.parameters, self.averaged_parameters, self.gradient, rates, decays = (
            MLPParameters(*shape) for _ in range(5)
        )
        self.parameters.gains[:] = 1
        self.parameters.biases[-1][:, 0] = dataset.compute_base_scores()
        self.parameters.biases[0][:] = rng.normal(0, 0.5, self.parameters.biases[0].shape)
        for weights in self.parameters.weights[:-1]:
            weights[:] = rng.normal(0, weights.shape[1] ** -0.5, weights.shape)
        rates.vector[:] = 1
        rates.gains[:] = _GAIN_RATE_MULTIPLIER
        for weights in decays.weights:
            weights[:] = _WEIGHT_DECAY
        self.rates = rates.vector
        self.decays = decays.vector
        self.adam = Adam(self.parameters.vector, decays=(0.9, 0.95))
        self.importances = dataset.compute_sampling_importances().astype(np.float32)
        sampling_weights = dataset.compute_fold_weights() * self.importances + 1e-30
        self.importances /= np.average(self.importances, weights=dataset.weights)
        self.cumulative_weights = sampling_weights.cumsum(axis=1, dtype=np.float64)
        self.l1_penalty = _GAIN_L1_PENALTY * len(features) ** 0.5 / float(dataset.weights.sum())

    def sample_batches(self, n_steps: int, batch_size: int) -> np.ndarray:
        """Return (steps, fold models, batch_size) row indices, by systematic sampling.

        Systematic sampling balances the number of times that each row is used.
        """
        points = (np.arange(n_steps * batch_size) + self.rng.random()) / (n_steps * batch_size)
        row_indices = [
            self.rng.permutation(cumulative.searchsorted(points * cumulative[-1]))
            for cumulative in self.cumulative_weights
        ]
        return np.reshape(row_indices, (-1, n_steps, batch_size)).swapaxes(0, 1)

    def run_step(self, batch: np.ndarray, learning_rate: float) -> None:
        """Run one Adam step for each fold model on its rows of `batch`."""
        rows = self.rows.take(batch, axis=0)
        gradient = self.gradient.vector
        activations = self.parameters.forward(rows)
        errors = self.dataset.loss.apply_inverse_link(activations[-1]) - self.dataset.y_true[batch]
        weighted = errors / (batch.shape[1] * self.importances[batch][..., None])
        self.parameters.backward(rows, activations, weighted, self.gradient)
        self.gradient.gains += (
            self.noise_fraction * self.l1_penalty * np.sign(self.parameters.gains)
        )
        gradient += 1e-12  # Keeps the moments of dead units from becoming slow denormal numbers.
        self.adam.update(gradient)
        updates = self.rates * self.adam.mean / (np.sqrt(self.adam.mean_square) + 1e-7)
        updates += self.noise_fraction * self.decays * self.parameters.vector
        self.parameters.vector -= (
            learning_rate * min(1, self.adam.step_count / _WARMUP_STEP_COUNT) * updates
        )
        self.averaged_parameters.vector += (
            self.parameters.vector - self.averaged_parameters.vector
        ) / max(1, _AVERAGING_FRACTION * self.adam.step_count)

    def compute_validation_loss(self) -> float:
        """Return the mean loss of the averaged fold models on their excluded folds."""
        _, y_true, weights, folds, n_fold_models, loss = self.dataset
        total = 0.0
        for fold in range(n_fold_models):
            fold_rows = np.flatnonzero(folds == fold)
            for batch in split_row_blocks(len(fold_rows), _VALIDATION_BATCH_SIZE):
                rows = fold_rows[batch]
                scores = self.averaged_parameters.forward(self.rows[rows], fold)[-1]
                total += float(loss.compute_row_losses(scores, y_true[rows]) @ weights[rows])
        return total / (float(weights[folds < n_fold_models].sum()) + 1e-30)


def fit_mlps(dataset: LearnerDataset, features: np.ndarray, seed: int) -> CrossFit:
    """Train MLPs on `features`, and keep the weights with the lowest validation loss."""
    trainer = _MLPTrainer(dataset, features, np.random.default_rng(seed))
    n_steps, batch_size = defaults.choose_mlp_schedule(dataset.weights.sum(), dataset.loss.n_labels)
    best_loss = np.inf
    best_vector = trainer.parameters.vector
    best_iteration = 0
    for iteration in range(_VALIDATION_COUNT):
        for batch in trainer.sample_batches(n_steps // _VALIDATION_COUNT, batch_size):
            trainer.run_step(
                batch, trainer.learning_rate * (1 - 0.9 * trainer.adam.step_count / n_steps)
            )
        validation_loss = trainer.compute_validation_loss()
        trainer.noise_fraction = _estimate_noise_fraction(validation_loss, dataset.loss.n_labels)
        if validation_loss <= best_loss:
            best_loss = validation_loss
            best_vector = trainer.averaged_parameters.vector.copy()
            best_iteration = iteration
        elif iteration - best_iteration >= _N_ITER_NO_CHANGE:
            break
    trainer.parameters.vector[:] = best_vector
    fold_models = tuple(
        trainer.parameters.extract_mlp(index, features) for index in range(dataset.n_fold_models)
    )
    return CrossFit.from_fold_models(fold_models, dataset.loss)


def _estimate_noise_fraction(validation_loss: float, n_labels: int) -> float:
    """Return the unexplained fraction of the target; 1 if binary, as one bit is noisy."""
    if n_labels == 2:
        return 1.0
    return min(2 * validation_loss / float(np.log(n_labels)) if n_labels else validation_loss, 1.0)
