"""The plot of one group's series."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from grouped_tables import add_missing_values, create_imputer, make_visits

from skmbm import plot

INVALID_MATHTEXT = r"$\cost{$"


def test_plot_shows_sorted_group_with_imputations_and_intervals():
    X_missing = (
        add_missing_values(make_visits(12))
        .rename(columns={"level": INVALID_MATHTEXT})
        .sample(frac=1, random_state=0)
    )
    X_missing["day"] = pd.Timestamp("2021-03-01") + pd.to_timedelta(X_missing["day"], unit="D")
    imputer = create_imputer(groups="patient", time="day").fit(X_missing)
    ax = plot.plot_series(imputer, X_missing, INVALID_MATHTEXT, "p0-3", level=0.8)
    ax.figure.canvas.draw()
    group_rows = X_missing[X_missing["patient"] == "p0-3"].sort_index()
    missing_mask = group_rows[INVALID_MATHTEXT].isna()
    bounds = imputer.transform_interval(group_rows, 0.8)
    _, observed, imputed = (line.get_ydata() for line in ax.lines)
    np.testing.assert_allclose(observed, group_rows[INVALID_MATHTEXT].dropna())
    np.testing.assert_allclose(
        imputed, imputer.transform(group_rows)[INVALID_MATHTEXT][missing_mask]
    )
    actual_bounds = np.array(ax.collections[0].get_segments())[:, :, 1].T
    np.testing.assert_allclose(
        actual_bounds, [bound[INVALID_MATHTEXT][missing_mask] for bound in bounds]
    )
    with pytest.raises(ValueError, match="one of the 12 values in column 'patient'"):
        plot.plot_series(imputer, X_missing, INVALID_MATHTEXT)
    with pytest.raises(ValueError, match="'state' must hold numbers"):
        plot.plot_series(imputer, X_missing, "state", "p0-3")
    plt.close("all")
