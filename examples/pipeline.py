"""Two ways to predict from incomplete rows, compared under cross-validation."""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from skmbm import GibbsImputer, MarkovBlanketRegressor

X, y = load_diabetes(return_X_y=True)
X[np.random.default_rng(0).random(X.shape) < 0.3] = np.nan

models = {
    "SimpleImputer, then ridge": make_pipeline(SimpleImputer(), RidgeCV()),
    "GibbsImputer, then ridge": make_pipeline(GibbsImputer(random_state=0), RidgeCV()),
    "MarkovBlanketRegressor": MarkovBlanketRegressor(random_state=0),
}
print("R² on the diabetes table with 30% of its inputs missing, over five folds:")
for name, model in models.items():
    scores = cross_val_score(model, X, y, error_score="raise")
    print(f"  {name:<26} {scores.mean():.3f} ± {scores.std():.3f}")
