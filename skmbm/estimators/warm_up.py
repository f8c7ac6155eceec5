"""Compiles every kernel ahead of time, by using each estimator on a small table."""

import warnings

import numpy as np

from skmbm.distributions import NumericDistribution
from skmbm.estimators.bayesian_network import BayesianNetwork
from skmbm.estimators.classifier import MarkovBlanketClassifier
from skmbm.estimators.imputer import GibbsImputer
from skmbm.estimators.latent_class import LatentClassModel
from skmbm.estimators.parzen import ParzenConditionalDensity, ParzenDensity
from skmbm.estimators.regressor import MarkovBlanketRegressor

_ROW_COUNT = 240
_CATEGORICAL_COLUMNS = [3, 4]


def warm_up() -> None:
    """Compile all of skmbm's kernels now, and cache them for later processes.

    Call it once while building a container. The cache is valid only for the same CPU
    model; ``NUMBA_CACHE_DIR`` sets its directory. With a populated cache, a call takes a
    few seconds.
    """
    rng = np.random.default_rng(0)
    latent_factor = rng.normal(size=(_ROW_COUNT, 1))
    X_complete = latent_factor + 0.5 * rng.normal(size=(_ROW_COUNT, 5))
    X_complete[:, 2] = np.exp(X_complete[:, 2])
    label_scores = X_complete[:, _CATEGORICAL_COLUMNS]
    X_complete[:, _CATEGORICAL_COLUMNS] = np.digitize(label_scores, [-0.5, 0.5])
    X = np.where(rng.random(X_complete.shape) < 0.1, np.nan, X_complete)
    # Warnings would concern only the synthetic table.
    with warnings.catch_warnings(action="ignore"):
        _run_imputers(X)
        _run_predictors(X, latent_factor[:, 0])
        _estimate_densities(X, latent_factor[:, 0])
        _fit_discrete_models(X)


def _run_imputers(X: np.ndarray) -> None:
    for conditional in "auto", "linear", "parzen":
        imputer = GibbsImputer(
            conditional=conditional, categorical_features=_CATEGORICAL_COLUMNS, random_state=0
        )
        imputer.fit(X).transform_interval(X[:20])
        imputer.sample_imputations(X, 2)
        imputer.score(X[:20])
        _evaluate_distribution(imputer.model_.query(X[:20], 2))
    GibbsImputer(conditional="linear", random_state=0).fit(np.r_[X, X + 1e-4])  # near duplicates
    GibbsImputer(max_value=1.5, random_state=0).fit(X).sample_imputations(X, 2)  # truncated draws
    rounded = X.round(1)
    GibbsImputer(conditional="linear", random_state=0).fit(rounded).score(rounded[:20])
    imputer.model_.diagnose(X[:40].round(3), n_chains=4, n_sweeps=8)
    imputer.model_.blankets_  # noqa: B018 (it is learned on first use)
    groups, times = np.divmod(np.arange(len(X)), 12)
    panel = np.column_stack(
        [X[:, :3] + np.sin(groups + times / 4)[:, None], X[:, 3:], groups, times]
    )
    imputer = GibbsImputer(
        groups=5, time=6, categorical_features=_CATEGORICAL_COLUMNS, random_state=0
    )
    imputer.fit(panel).transform(panel)
    imputer.sample_imputations(panel, 2)
    nested = np.column_stack([panel[:, :3], groups // 2, groups])
    GibbsImputer(groups=[3, 4], random_state=0).fit(nested).sample_imputations(nested, 2)


def _run_predictors(X: np.ndarray, y: np.ndarray) -> None:
    regressor = MarkovBlanketRegressor(
        categorical_features=_CATEGORICAL_COLUMNS, random_state=0
    ).fit(X, y)
    _evaluate_distribution(regressor.predict_distribution(X[:20]))
    for thresholds in [0], [-0.5, 0.5]:
        classifier = MarkovBlanketClassifier(
            categorical_features=_CATEGORICAL_COLUMNS, random_state=0
        )
        classifier.fit(X, np.digitize(y, thresholds)).predict(X[:20])


def _estimate_densities(X: np.ndarray, y: np.ndarray) -> None:
    density = ParzenDensity(categorical_features=_CATEGORICAL_COLUMNS, random_state=0).fit(X)
    density.score(X[:20])
    _evaluate_distribution(density.query(X[:20], 0))
    conditional = ParzenConditionalDensity(
        categorical_features=_CATEGORICAL_COLUMNS, random_state=0
    ).fit(X, y)
    conditional.score(X[:20], y[:20])
    conditional.predict(X[:20])


def _fit_discrete_models(X: np.ndarray) -> None:
    labels = X[:, _CATEGORICAL_COLUMNS]
    for table in labels, X:
        network = BayesianNetwork(random_state=0).fit(table)
        network.transform(table[:20])
        network.score(table[:20])
        network.sample(5)
    latent_model = LatentClassModel(2, random_state=0).fit(labels)
    latent_model.transform(labels[:20])
    latent_model.log_evidence(labels, "mcmc", n_particles=8)


def _evaluate_distribution(distribution: object) -> None:
    assert isinstance(distribution, NumericDistribution)
    distribution.cdf(distribution.median())
    distribution.mean()
