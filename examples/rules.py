"""Impute US macroeconomic series, in which the real interest rate follows from two other columns.

The table is `macrodata` (Federal Reserve Bank of St. Louis), as statsmodels ships it.
"""

import numpy as np
from statsmodels.datasets import macrodata

from skmbm import GibbsImputer

X = macrodata.load_pandas().data[["unemp", "infl", "tbilrate", "realint"]].iloc[1:]
X = X.mask(np.random.default_rng(0).random(X.shape) < 0.2)

for rules in None, "auto":
    imputer = GibbsImputer(rules=rules, random_state=0).set_output(transform="pandas").fit(X)
    tables = [imputer.transform(X), *imputer.sample_imputations(X, 10)]
    max_error = max((t.realint - (t.tbilrate - t.infl)).abs().max() for t in tables)
    print(f"rules={rules!r} finds {imputer.rules_}; realint is off by up to {max_error:.3f}")
