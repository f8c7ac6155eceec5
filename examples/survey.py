"""From weights, strata and clusters to a pooled prevalence and regression. It needs `svy`."""

import numpy as np
import polars as pl
import svy

from skmbm import GibbsImputer, describe_imputations, pool

# A simulated health survey: 4 regions, with 6 clinics in each and 20 patients in each clinic.
rng = np.random.default_rng(0)
clinic = np.arange(480) // 20
region = clinic // 6
age = rng.normal(45 + 4 * region, 12).round()
pressure = (100 + 0.6 * age + rng.normal(0, 4, 24)[clinic] + rng.normal(0, 12, 480)).round()
is_missing = rng.random(480) < np.where(age > 55, 0.35, 0.1)
survey = pl.DataFrame(
    {
        "region": region,
        "clinic": clinic,
        "weight": rng.uniform(500, 1500, 480) * (1 + region),
        "age": age,
        "pressure": np.where(is_missing, np.nan, pressure),
    }
)

# The imputation model sees the design: strata and weights as inputs, and clusters as groups.
imputer = GibbsImputer(groups="clinic", categorical_features=["region"], random_state=0)
tables = imputer.fit(survey).sample_imputations(survey, n_imputations=10)
print(describe_imputations(tables, by="region", weights="weight"))

design = svy.Design(stratum="region", psu="clinic", wgt="weight")
is_high = (pl.col("pressure") >= 140).cast(pl.Float64)
samples = [svy.Sample(table.with_columns(high=is_high), design) for table in tables]
print(pool((sample.estimation.mean("high") for sample in samples), transform="logit"))
print(pool(sample.glm.fit(y="pressure", x=["age"]) for sample in samples))
