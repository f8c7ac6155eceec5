"""Plot missingness, impute and pool a regression, on the sleep of 83 mammals.

The table is that of Savage and West (2007), as plotnine ships it. This also needs statsmodels and
matplotlib, and writes mammals.png to the working directory.
"""

import matplotlib.pyplot as plt
import numpy as np
import statsmodels.formula.api as smf
from plotnine.data import msleep

from skmbm import GibbsImputer, plot, pool

mammals = msleep[["vore", "sleep_total", "sleep_rem"]].assign(
    log_brain=np.log10(msleep.brainwt), log_body=np.log10(msleep.bodywt)
)
formula = "sleep_rem ~ sleep_total + log_brain"

imputer = GibbsImputer(random_state=0).fit(mammals)
tables = imputer.sample_imputations(mammals, n_imputations=20)
print(pool(smf.ols(formula, table).fit() for table in tables))
complete_cases = smf.ols(formula, mammals).fit()
print(f"\nComplete cases alone would use {complete_cases.nobs:.0f} of the {len(mammals)} rows.")

print("\nIf the species that were not measured have half an hour less of REM sleep:")
shifted = imputer.sample_imputations(mammals, n_imputations=20, shift={"sleep_rem": -0.5})
print(pool(smf.ols(formula, table).fit() for table in shifted))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
plot.plot_missingness(mammals, ax=left)
plot.plot_observed_and_imputed(mammals, tables, "log_brain", ax=right)
figure.savefig("mammals.png", dpi=110)
