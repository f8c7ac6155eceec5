"""From a trial's long table to a primary analysis, jump to reference and a tipping point.

The simulated drug lowers a symptom score by 3 points at week 12, and patients with a high score
are the most likely to drop out. This also needs statsmodels and matplotlib, and writes
tipping_point.png to the working directory.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

from skmbm import GibbsImputer, pool

# The table as a trial's database holds it: one row for each attended visit.
rng = np.random.default_rng(1)
weeks = np.array([2, 4, 8, 12])
patients = pd.DataFrame({"patient": range(300), "arm": ["placebo", "drug"] * 150})
patients["baseline"] = rng.normal(24, 4, 300)
scores = rng.multivariate_normal(-np.sqrt(weeks), 20 * 0.9 ** np.abs(weeks - weeks[:, None]), 300)
scores += 8 + 0.6 * patients[["baseline"]].to_numpy()
scores -= np.outer(patients.arm == "drug", [0.5, 2, 3, 3])
drops_out = rng.random((300, 3)) < 1 / (1 + np.exp(2.2 - 0.15 * (scores[:, :-1] - 20)))
scores[:, 1:][np.logical_or.accumulate(drops_out, axis=1)] = np.nan
attended = patients.merge(pd.DataFrame({"week": weeks}), how="cross")
attended = attended.assign(score=scores.ravel()).dropna()

# Add a row with a missing score for each scheduled visit that a patient did not attend.
visits = patients.merge(pd.DataFrame({"week": weeks}), how="cross").merge(attended, how="left")
imputer = GibbsImputer(groups="patient", time="week", random_state=0).fit(visits)


def estimate_effect(tables):
    """Return the pooled difference between the arms at week 12, adjusted for the baseline."""
    formula = "score ~ C(arm, Treatment('placebo')) + baseline"
    pooled = pool(smf.ols(formula, table[table.week == 12]).fit() for table in tables)
    return pooled["C(arm, Treatment('placebo'))[T.drug]"]


for name, options in {
    "Missing at random": {},
    "Jump to reference": {"reference": {"arm": "placebo"}, "strategy": "jump_to_reference"},
}.items():
    effect = estimate_effect(imputer.sample_imputations(visits, 20, by="arm", **options))
    print(f"{name}: {effect.estimate:.2f} (SE {effect.std_error:.2f}, p = {effect.p_value:.2g})")

# How much worse than imputed must the drug arm's dropouts be to change the conclusion?
shifts = np.arange(0, 13, 4)
effects = [
    estimate_effect(
        imputer.sample_imputations(
            visits, 20, by="arm", shift={"score": shift * (visits.arm == "drug")}
        )
    )
    for shift in shifts
]
estimates = [effect.estimate for effect in effects]
lower, upper = np.transpose([effect.interval(0.95) for effect in effects])
tipping_point = np.interp(0, upper, shifts)
print(f"The 95% interval reaches 0 at a shift of {tipping_point:.1f} points.")

figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
axes.plot(shifts, estimates, marker="o", label="estimate")
axes.fill_between(shifts, lower, upper, alpha=0.2, label="95% interval")
axes.axhline(0, color="black", linewidth=0.8)
axes.axvline(tipping_point, color="gray", linestyle="--", label=f"tips at {tipping_point:.1f}")
axes.set(
    xlabel="Points added to the drug arm's imputed scores",
    ylabel="Drug minus placebo at week 12",
)
axes.legend()
figure.savefig("tipping_point.png", dpi=110)
