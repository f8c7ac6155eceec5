"""Impute and pool hazard ratios, on the Stanford heart transplant data."""

import numpy as np
import statsmodels.api as sm
import statsmodels.formula.api as smf

from skmbm import GibbsImputer, missing_patterns, plot, pool

patients = sm.datasets.heart.load_pandas().data.set_axis(["days", "died", "age"], axis=1)
patients["age"] = patients.age.mask(np.random.default_rng(0).random(len(patients)) < 0.25)
print(missing_patterns(patients))
plot.plot_missingness(patients)

at_risk = patients.days.rank(ascending=False, method="max")
patients["hazard"] = [
    (patients.died / at_risk)[patients.days <= day].sum() for day in patients.days
]
tables = GibbsImputer(random_state=0).fit(patients).sample_imputations(patients, n_imputations=40)
plot.plot_observed_and_imputed(patients, tables, "age", against="days")

pooled = pool(smf.phreg("days ~ age", table, status=table.died).fit() for table in tables)
print(pooled.summary(exponentiate=True))
print(pooled.imputations_needed(), "imputations needed")
