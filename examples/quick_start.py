"""Impute a real table, predict with intervals, and compare with scikit-learn."""

import warnings

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

from skmbm import GibbsImputer, MarkovBlanketRegressor

warnings.simplefilter("ignore", ConvergenceWarning)  # IterativeImputer stops at ten rounds.

X_true, y = load_diabetes(return_X_y=True)
X_true = scale(X_true)
missing_mask = np.random.default_rng(0).random(X_true.shape) < 0.2
X = np.where(missing_mask, np.nan, X_true)

print("Diabetes table, 20% of cells removed. RMSE of the imputed values, in standard deviations:")
for imputer in SimpleImputer(), KNNImputer(), IterativeImputer(), GibbsImputer(random_state=0):
    error = root_mean_squared_error(X_true[missing_mask], imputer.fit_transform(X)[missing_mask])
    print(f"  {type(imputer).__name__:<30} {error:.3f}")

X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
regressor = MarkovBlanketRegressor(random_state=0)
print("Disease progression from incomplete rows. RMSE on test rows:")
for model in HistGradientBoostingRegressor(random_state=0), regressor:
    error = root_mean_squared_error(y_test, model.fit(X_train, y_train).predict(X_test))
    print(f"  {type(model).__name__:<30} {error:.1f}")

lower, upper = regressor.predict_distribution(X_test).interval(0.9)
coverage = np.mean((lower <= y_test) & (y_test <= upper))
print(f"Its 90% intervals cover {coverage:.0%} of the test targets. The first three:")
for mean, low, high, y_true in zip(
    regressor.predict(X_test[:3]), lower, upper, y_test, strict=False
):
    print(f"  predicted {mean:.0f} ({low:.0f} to {high:.0f}), true {y_true:.0f}")
