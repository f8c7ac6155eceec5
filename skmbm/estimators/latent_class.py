"""The latent class estimator."""

from collections.abc import Hashable
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning

from skmbm._runtime.random import draw_seed
from skmbm._runtime.validation import check_integer, check_number, check_weights
from skmbm._runtime.warning import warn_caller
from skmbm.distributions import GaussianMixtures, LabelDistribution, NumericDistribution
from skmbm.estimators.base import TableEstimator, atomic_fit
from skmbm.estimators.parameters import create_workers
from skmbm.estimators.targets import MAX_CLASS_COUNT
from skmbm.evidence import Evidence, compute_log_evidence
from skmbm.evidence.scores import check_method
from skmbm.latent import profiles, selection
from skmbm.latent.bootstrap import LikelihoodRatioTest, run_bootstrap_likelihood_ratio_test
from skmbm.latent.columns import ColumnPartition, get_display_labels
from skmbm.latent.joint_mode import fill_joint_modes
from skmbm.latent.patterns import ResponsePatterns
from skmbm.latent.problem import METHODS_FOR_MEASUREMENTS, LatentProblem, score_mode
from skmbm.latent.search import LatentModeSearch
from skmbm.latent.standard_errors import StandardErrors, compute_standard_errors
from skmbm.latent.type_inference import infer_schema
from skmbm.table import wrap_table
from skmbm.table.alignment import align_rows
from skmbm.table.column import format_first_values
from skmbm.table.type_inference import format_identifier_note

MAX_PROBABILITY_COUNT = 2_000_000


class LatentClassModel(OneToOneFeatureMixin, TransformerMixin, TableEstimator):
    """Naive Bayes with a hidden class, for categorical and numeric data with missing values.

    Each row belongs to one unobserved class, within which its columns are independent: a label
    has its own probabilities in each class, and a measurement its own normal distribution. Missing
    cells, and labels unseen in training, are marginalised.

    Parameters
    ----------
    n_classes : int or "auto", default="auto"
        The number of classes. "auto" adds classes until two more fail to raise the
        Cheeseman-Stutz score (BIC if `prior` is None), and skips fits with an empty or a
        duplicate class.
    max_classes : int, default=20
        Maximum number of classes that "auto" evaluates.
    prior : float or None, default=1.0
        The Dirichlet parameter of the class weights and of every profile. EM finds the posterior
        mode in log odds, which adds `prior` to each count, and as many rows to each measurement's
        variance estimate. None finds the maximum likelihood.
    n_init : int, default=20
        Number of random initialisations of EM for each number of classes.
    max_iter : int, default=500
        Maximum number of accelerated EM cycles per initialisation. A cycle takes three E steps.
    tol : float, default=1e-9
        EM stops when a cycle improves its objective by less than this fraction.
    categorical_features : "auto", "from_dtype", "all" or array-like, default="auto"
        Numeric or date columns to treat as categorical. "auto" takes those with up to 20 integers
        or 11 fractional values, "from_dtype" none, and a list those that it names.
    missing_values : scalar, list or dict, default=np.nan
        Missing-value markers, besides NaN, None, NA and null.
    n_jobs : int or None, default=None
        Threads for the starts, the resamples and the runs of "mcmc". It never changes a result.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the starts, the resamples and "mcmc".
    verbose : int, default=0
        Shows progress bars if positive.

    Attributes
    ----------
    n_classes_ : int
        The number of classes. They are numbered by decreasing weight.
    weights_ : ndarray of shape (n_classes_,)
        The probability of each class.
    labels_by_column_ : dict of ndarray
        The labels of each categorical column.
    profiles_ : dict of ndarray
        For those columns, the probability of each label in each class, with one row per class.
    means_, std_devs_ : dict of ndarray
        For each measurement, its mean and standard deviation in each class.
    scores_ : dict of ndarray
        A table with one entry per number of classes tried: "n_classes", "cs-map" and "bic-map"
        (or "bic-ml" if `prior` is None), "log_likelihood", "n_parameters", "aic", "bic",
        "adjusted_bic", "caic", "entropy", "separation", "n_empty" and "n_duplicate_pairs". The
        scores with a hyphen are better when higher, and the four criteria when lower.
    log_likelihood_ : float
        The total log likelihood of the training rows.
    separation_ : float
        1 - (mean entropy of a training row's class) / log(n_classes_). NaN for one class.
    empty_classes_ : ndarray of int
        The classes that are expected to hold less than half a training row.
    duplicate_classes_ : ndarray of shape (n_pairs, 2)
        Pairs of classes whose profiles agree within 0.01 everywhere.
    ignored_columns_ : list
        Columns excluded from the classes and the scores: those with nothing observed,
        identifiers and serial numbers. They are never imputed or sampled.
    notes_ : list of str
        Messages about the exclusions and automatic choices in `fit`; usually empty.
    n_iter_ : int
        The cycles taken from the best start.
    converged_ : bool
        Whether it met `tol`.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of str
        The column names, if they are all strings.

    Examples
    --------
    >>> from skmbm import LatentClassModel
    >>> X = [[0, 0, 0, 0]] * 30 + [[1, 1, 1, 1]] * 20
    >>> model = LatentClassModel(random_state=0).fit(X)
    >>> model.n_classes_
    2
    >>> model.transform([[1, 1, float("nan"), 1]])
    array([[1., 1., 1., 1.]])
    """

    def __init__(
        self,
        n_classes: int | str = "auto",
        *,
        max_classes: int = 20,
        prior: float | None = 1.0,
        n_init: int = 20,
        max_iter: int = 500,
        tol: float = 1e-9,
        categorical_features: Any = "auto",
        missing_values: Any = np.nan,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_classes = n_classes
        self.max_classes = max_classes
        self.prior = prior
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.categorical_features = categorical_features
        self.missing_values = missing_values
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @atomic_fit
    def fit(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Find the classes.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_columns)
        y : ignored
        sample_weight : array-like of shape (n_rows,), optional
            A weight of 2 counts as two rows.

        Returns
        -------
        self
        """
        is_automatic = isinstance(self.n_classes, str) and self.n_classes == "auto"
        if is_automatic:
            max_classes = check_integer("max_classes", self.max_classes, 1, MAX_CLASS_COUNT)
        else:
            max_classes = check_integer(
                'n_classes, if not "auto",', self.n_classes, 1, MAX_CLASS_COUNT
            )
        self._seed = draw_seed(self.random_state)
        prior = self._validate_prior() or 0.0
        search = self._build_search()
        schema, X_encoded, weights = infer_schema(
            X, sample_weight, self.categorical_features, self.missing_values
        )
        self._set_schema(schema)
        self._partition_columns(X_encoded, weights, max_classes)
        patterns = self._column_partition.build_patterns(X_encoded, weights)
        class_counts = range(1, max_classes + 1)
        candidates, best_candidate = selection.search_class_counts(
            patterns, class_counts if is_automatic else class_counts[-1:], prior, search
        )
        self.scores_ = selection.build_score_table(
            candidates, patterns, self._column_partition.compute_log_jacobian(patterns)
        )
        self._set_fitted_attributes(best_candidate, patterns)
        if is_automatic and self.n_classes_ == max_classes > 1:
            warn_caller(
                f"The score was still rising at max_classes={max_classes}. Raise it to try "
                "more classes."
            )
        if not self.converged_:
            message = f"EM did not converge in max_iter={self.max_iter} cycles. Raise it, or tol."
            warn_caller(message, ConvergenceWarning)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row of `X`."""
        return self.predict_proba(X).argmax(axis=1)

    def fit_predict(
        self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        """Find the classes, and return the most probable one for each row of `X`."""
        return self.fit(X, y, sample_weight).predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each class, of shape (n_rows, n_classes_)."""
        return self._compute_posteriors(self._encode_table(X))[0]

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the log likelihood of the observed cells of each row of `X`.

        A rounded measurement scores the mean density over its rounding interval.
        """
        X_encoded = self._encode_table(X)
        return self._column_partition.score_rows(self._parameter_table, X_encoded)

    def score(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Return the mean of `score_samples`."""
        scores = self.score_samples(X)
        return float(
            np.average(scores, weights=check_weights(align_rows(sample_weight, X), len(scores)))
        )

    def transform(self, X: Any) -> Any:
        """Return `X` with expected values, and each row's jointly most probable labels, imputed.

        Missing values in `ignored_columns_` are not imputed.
        """
        X_encoded = self._encode_table(table := wrap_table(X, allow_no_rows=True))
        probabilities, _ = self._compute_posteriors(X_encoded)
        label_profiles = {}
        for j, name in enumerate(self.schema_.names):
            if name in self.means_:
                missing_mask = np.isnan(X_encoded[:, j])
                X_encoded[missing_mask, j] = profiles.mix_profiles(
                    probabilities[missing_mask], self.means_[name][:, None]
                )[:, 0]
            elif self.profiles_[name].size:
                label_profiles[j] = self.profiles_[name]
        fill_joint_modes(X_encoded, probabilities, label_profiles)
        return self._format_output(
            self.schema_.complete(table, X_encoded, fill_empty_columns=False)
        )

    def query(self, X: Any, column: Hashable) -> LabelDistribution | NumericDistribution:
        """Return the distribution of one column, given each row's other observed cells.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_columns)
        column : str or int
            The column's name or index.

        Returns
        -------
        LabelDistribution or NumericDistribution
        """
        X_encoded = self._encode_table(X)
        column_index = self.schema_.get_column_index(column)
        name = self.schema_.names[column_index]
        X_encoded[:, column_index] = np.nan
        probabilities, _ = self._compute_posteriors(X_encoded)
        if name in self.means_:
            mixtures = GaussianMixtures(probabilities, self.means_[name], self.std_devs_[name])
            return NumericDistribution.from_mixtures(
                mixtures, self._column_partition.get_range(column_index)
            )
        if not self.profiles_[name].size:
            raise ValueError(f"Column {name!r} is not modelled: it is empty or an identifier.")
        label_probabilities = profiles.mix_profiles(probabilities, self.profiles_[name])
        return LabelDistribution(self.labels_by_column_[name], label_probabilities)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Any:
        """Draw new rows, in the container type of the training table.

        Parameters
        ----------
        n_samples : int, default=1
        random_state : int, RandomState, Generator or None, default=None
            None uses the estimator's `random_state`.

        Returns
        -------
        ndarray or data frame of shape (n_samples, n_columns)
        """
        n_samples, seed = self._validate_sample_arguments(n_samples, random_state)
        column_profiles = list(self.profiles_.values())
        rng = np.random.default_rng(seed)
        X_encoded = self._column_partition.sample_encoded_rows(
            self.schema_, self._parameter_table, column_profiles, n_samples, rng
        )
        return self.schema_.build_table(X_encoded)

    def standard_errors(self, X: Any, *, sample_weight: ArrayLike | None = None) -> StandardErrors:
        """Return the standard errors of the parameters, from the observed information.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_columns)
        sample_weight : array-like of shape (n_rows,), optional
            The rows and the weights that were passed to `fit`.

        Returns
        -------
        StandardErrors
            It has `weights`, `profiles`, `means` and `std_devs`, shaped like those attributes.

        Raises
        ------
        NotPositiveDefiniteError
            If the rows do not determine the parameters, as with too many classes.
        """
        patterns = self._encode_patterns(X, sample_weight)
        log_likelihood = patterns.weights @ patterns.compute_posteriors(self._parameter_table)[1]
        if not np.isclose(
            log_likelihood + self._column_partition.compute_log_jacobian(patterns),
            self.log_likelihood_,
            1e-9,
        ):
            raise ValueError("standard_errors needs the rows and the sample_weight that fit saw.")
        errors = compute_standard_errors(
            patterns, self._parameter_table, self._validate_prior() or 0.0, self._build_search()
        )
        return StandardErrors(
            errors[0],
            *self._column_partition.split_parameters_by_column(
                self.schema_, errors, add_centers=False
            ),
        )

    def likelihood_ratio_test(
        self, X: Any, n_resamples: int = 99, *, sample_weight: ArrayLike | None = None
    ) -> LikelihoodRatioTest:
        """Test `n_classes_` classes against one more, by the parametric bootstrap.

        Both models are refitted to `X`, and to tables with its missing mask that are drawn from the
        smaller one. A small p-value supports one more class.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_columns)
        n_resamples : int, default=99
            The p-value is at least ``1 / (1 + n_resamples)``.
        sample_weight : array-like of shape (n_rows,), optional
            Integer frequency weights.

        Returns
        -------
        LikelihoodRatioTest
            It has `statistic`, `p_value` and `null_statistics`.
        """
        patterns = self._encode_patterns(X, sample_weight)
        prior = self._validate_prior() or 0.0
        n_resamples = check_integer("n_resamples", n_resamples, 1)
        return run_bootstrap_likelihood_ratio_test(
            patterns, self.n_classes_, prior, self._build_search(), n_resamples
        )

    def log_evidence(
        self,
        X: Any,
        method: str = "cs-map",
        *,
        n_particles: int | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Evidence:
        """Return the log marginal likelihood of `X` under `n_classes_` classes.

        The parameters are re-optimised on `X`, to the mode that `method` needs. The fitted
        model is unchanged.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_columns)
        method : str, default="cs-map"
            "laplace", "laplace-block", "laplace-diagonal", "bic-map", "bic-ml", "cs-map", "cs-ml"
            or "mcmc". All but "bic-ml" need a `prior`. Only the "bic" and "cs" scores take
            measurements.
        n_particles : int or None, default=None
            Particles in each of the eight runs of "mcmc". More give a smaller error. None takes
            32 to 1,024, by the size of the problem.
        sample_weight : array-like of shape (n_rows,), optional
            A weight of 2 counts as two rows. "mcmc" needs integer weights.

        Returns
        -------
        Evidence
            A float. That of "mcmc" also has a ``std_error``, and warns if it is unreliable.

        Raises
        ------
        NotPositiveDefiniteError
            If a Laplace method finds that the Hessian is not positive definite.
        """
        patterns = self._encode_patterns(X, sample_weight)
        prior = self._validate_prior()
        search = self._build_search()
        if not self.means_:
            problem = LatentProblem(patterns, self.n_classes_, search)
            return compute_log_evidence(
                problem,
                method,
                prior,
                seed=search.seed,
                n_particles=n_particles,
                workers=search.workers,
            )
        check_method(method, prior)
        if method not in METHODS_FOR_MEASUREMENTS:
            raise ValueError(
                f"{method!r} supports only categorical columns, but the model has the measurements "
                f"{format_first_values(list(self.means_))}. Use one of "
                f"{format_first_values(METHODS_FOR_MEASUREMENTS)}."
            )
        prior_strength = prior or 0.0
        mode = search.find_mode(
            patterns, self.n_classes_, 0.0 if "-ml" in method else prior_strength
        )
        score = score_mode(patterns, mode.parameter_table, method, prior_strength, search)
        return Evidence(score + self._column_partition.compute_log_jacobian(patterns))

    def _validate_prior(self) -> float | None:
        return None if self.prior is None else check_number("prior", self.prior, 1e-12, 1e9)

    def _build_search(self) -> LatentModeSearch:
        return LatentModeSearch(
            n_init=check_integer("n_init", self.n_init, 1),
            max_iter=check_integer("max_iter", self.max_iter, 1),
            tol=check_number("tol", self.tol, 0),
            seed=self._seed,
            workers=create_workers(self),
        )

    def _partition_columns(
        self, X_encoded: np.ndarray, weights: np.ndarray, n_classes: int
    ) -> None:
        """Exclude uninformative columns, and check the parameter count for `n_classes`."""
        self._column_partition, notes = ColumnPartition.fit(self.schema_, X_encoded, weights)
        n_labels = self._column_partition.n_labels
        ignored_columns = self._column_partition.get_ignored_columns(self.schema_)
        if n_labels.sum() * n_classes > MAX_PROBABILITY_COUNT:
            largest_column = self.schema_.names[
                self._column_partition.label_columns[n_labels.argmax()]
            ]
            raise ValueError(
                f"{n_labels.sum():,} labels times {n_classes} classes exceed the limit of "
                f"{MAX_PROBABILITY_COUNT:,}. Column {largest_column!r} has the most labels. "
                "Merge labels, or reduce n_classes or max_classes."
            )
        if identifiers := [column.name for column in ignored_columns if not column.is_empty]:
            notes.append(
                "Columns whose values hardly repeat are left out of the classes, and never "
                f"filled: {format_first_values(identifiers)}."
            )
            warn_caller(notes[-1])
        self.ignored_columns_ = [column.name for column in ignored_columns]
        # Drop the schema's notes on these columns: they describe how other models treat them.
        replaced_notes = {format_identifier_note(c) for c in ignored_columns if c.is_identifier}
        self.notes_ = [note for note in self.schema_.notes if note not in replaced_notes] + notes

    def _set_fitted_attributes(
        self, best_candidate: selection.LatentClassCandidate, patterns: ResponsePatterns
    ) -> None:
        self._parameter_table = table = best_candidate.mode.parameter_table
        self.n_classes_ = best_candidate.n_classes
        self.weights_ = table[0]
        score_index = self.scores_["n_classes"].tolist().index(best_candidate.n_classes)
        self.log_likelihood_ = float(self.scores_["log_likelihood"][score_index])
        self.separation_ = float(self.scores_["separation"][score_index])
        self.empty_classes_ = best_candidate.empty_classes
        self.duplicate_classes_ = best_candidate.duplicate_pairs
        self.n_iter_ = best_candidate.mode.n_iter
        self.converged_ = best_candidate.mode.converged
        self.profiles_, self.means_, self.std_devs_ = (
            self._column_partition.split_parameters_by_column(self.schema_, table)
        )
        self.labels_by_column_ = {
            column.name: get_display_labels(column)[: self.profiles_[column.name].shape[1]]
            for column in self.schema_.columns
            if column.name in self.profiles_
        }
        if collapsed_columns := list(
            compress(self.means_, selection.find_collapsed_measurements(patterns, table))
        ):
            self.notes_.append(
                f"A class holds a single value of {format_first_values(collapsed_columns)}, so its "
                "standard deviation there is unreliable. The values may be far from normal, or "
                "n_classes too large."
            )

    def _encode_patterns(self, X: Any, sample_weight: ArrayLike | None) -> ResponsePatterns:
        X_encoded = self._encode_table(X)
        return self._column_partition.build_patterns(
            X_encoded, check_weights(align_rows(sample_weight, X), len(X_encoded))
        )

    def _compute_posteriors(self, X_encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._column_partition.compute_posteriors(self._parameter_table, X_encoded)
