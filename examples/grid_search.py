"""Search the kernel bandwidths of three estimators, and plot their validation curves."""

from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.model_selection import GridSearchCV

from skmbm import GibbsImputer, MarkovBlanketRegressor, ParzenConditionalDensity

X, y = make_friedman1(300, n_features=5, noise=1.0, random_state=0)
table = np.c_[X, y]
table[np.random.default_rng(0).random(table.shape) < 0.2] = np.nan
scales = [0.1, 0.3, 1, 3, 10]

figure, axes = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
# The cache holds training rows, so it is deleted after the searches.
with TemporaryDirectory() as cache_directory:
    problems = [
        (ParzenConditionalDensity(), (X, y), "log density of y"),
        (GibbsImputer(memory=cache_directory), (table,), "log density of a cell"),
        (MarkovBlanketRegressor(memory=cache_directory), (X, y), "R²"),
    ]
    for ax, (estimator, data, score_name) in zip(axes, problems, strict=True):
        estimator.set_params(random_state=0)
        search = GridSearchCV(estimator, {"bandwidth_scale": scales}, cv=2).fit(*data)
        name = type(estimator).__name__
        print(f"{name}: {search.best_params_}, {score_name} {search.best_score_:.3f}")
        print("  bandwidth_:", search.best_estimator_.bandwidth_.round(2))
        results = search.cv_results_
        ax.errorbar(scales, results["mean_test_score"], results["std_test_score"], marker="o")
        ax.set(xscale="log", xlabel="bandwidth_scale", ylabel=f"held-out {score_name}", title=name)
figure.savefig("validation_curves.png")
