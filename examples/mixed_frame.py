"""Impute a data frame of numeric, text, ordinal and boolean columns, keeping its dtypes."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_wine

from skmbm import GibbsImputer

wine = load_wine(as_frame=True)
complete_frame = wine.data[["alcohol", "flavanoids", "proline"]].assign(
    cultivar=wine.target_names[wine.target],
    colour=pd.qcut(wine.data.color_intensity, 3, labels=["pale", "medium", "deep"]),
    acidic=(wine.data.malic_acid > 2.5).astype("boolean"),
)
missing_mask = np.random.default_rng(0).random(complete_frame.shape) < 0.2
frame = complete_frame.mask(missing_mask)

imputed = GibbsImputer(random_state=0).set_output(transform="pandas").fit_transform(frame)
print(frame.head(), imputed.head(), imputed.dtypes, sep="\n\n")
for name in "cultivar", "colour", "acidic":
    accuracy = (imputed[name] == complete_frame[name])[frame[name].isna()].mean()
    print(f"{name}: {accuracy:.0%} of the imputed labels are correct")
