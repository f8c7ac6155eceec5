"""Impute and pool a mixed model, on a simulated trial with missed visits and dropout.

Patients with a high score are the most likely to drop out. The true score rises by 0.5
a month under placebo, and by 0.3 less under treatment. This also needs statsmodels and
matplotlib, and writes visits.png to the working directory.
"""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

from skmbm import GibbsImputer, plot, pool

rng = np.random.default_rng(0)
patient, month = np.divmod(np.arange(80 * 10), 10)
treated = patient % 2
intercept, slope = rng.normal(size=(2, 80))[:, patient]
score = 10 + 2 * intercept + (0.5 - 0.3 * treated + 0.2 * slope) * month + rng.normal(0, 0.6, 800)
drops_out = (score > 13) & (rng.random(800) < 0.3)
has_dropped_out = (
    pd.Series(drops_out).groupby(patient).shift(fill_value=False).groupby(patient).cummax()
)
visits = pd.DataFrame({"patient": patient, "month": month, "treated": treated, "score": score})
visits["score"] = visits["score"].mask(has_dropped_out | (rng.random(800) < 0.1))

imputer = GibbsImputer(groups="patient", time="month", random_state=0).fit(visits)
tables = imputer.sample_imputations(visits, n_imputations=10)
models = (smf.mixedlm("score ~ month * treated", t, "~month", groups="patient") for t in tables)
print(pool(model.fit(method="powell") for model in models))

observed_mean = visits.groupby("month")["score"].mean().iloc[-1]
imputed_mean = np.mean([table["score"][month == 9].mean() for table in tables])
print(
    f"\nMean at the last visit: {observed_mean:.2f} observed, {imputed_mean:.2f} imputed, ", end=""
)
print(f"{score[month == 9].mean():.2f} without dropout.")

dropout_patient = patient[has_dropped_out & (month == 6)][0]
plot.plot_series(imputer, visits, "score", dropout_patient).figure.savefig("visits.png", dpi=110)
