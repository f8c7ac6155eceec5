"""Coverage of pooled 95% intervals in simulations, with and without `analysis=`.

About 35% of an input x is masked, with a probability that rises with the outcome. In `outcome`, the
outcome is masked instead. `auxiliary` has seven rows per column: 30% of each of the analysis's four
inputs is masked completely at random, and 15 more columns are noise. The method `declared` passes
the analysis model to `sample_imputations`, and `default` does not; both use one fitted imputer.
`benchmarks.coverage` defines the scores, but `seconds` excludes the fit.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from benchmarks.analyses import fit_cox_model, fit_regression
from benchmarks.coverage import Study, simulate_coverage, to_records
from benchmarks.results import ResultStore, create_parser
from benchmarks.timing import time_call
from skmbm import GibbsImputer

N_IMPUTATIONS = 5
SCORES = ["estimate", "coverage", "complete_coverage", "bias", "paired_bias", "std_error", "rmse"]
QUANTILE_FUNCTIONS = {
    "lognormal": lambda u: np.exp(0.8 * special.ndtri(u)),
    "count": lambda u: stats.poisson.ppf(u, 1.5),
    "zero_inflated": lambda u: special.gammaincinv(2, np.maximum(u - 0.6, 0) / 0.4),
    "binary": lambda u: 1.0 * (u > 0.7),
}


def mask_column(X_true, log_odds, rng, column_index=0):
    X_missing = X_true.copy()
    X_missing[rng.random(len(X_true)) < special.expit(log_odds), column_index] = np.nan
    return X_true, X_missing


def draw_normal_inputs(rng, n_rows):
    x, noise = rng.normal(size=(2, n_rows))
    return x, 0.5 * x + np.sqrt(0.75) * noise


def simulate_skewed(replicate, n_rows=300):
    rng = np.random.default_rng(replicate)
    z, noise = rng.normal(size=(2, n_rows))
    x = 0.5 * z + rng.gamma(4, 0.5, n_rows)
    y = x - z + noise
    return mask_column(np.c_[x, z, y], 0.7 * (y - 3), rng)


def simulate_transformed(quantile_function, replicate, n_rows=500):
    rng = np.random.default_rng([replicate, n_rows])
    latent, z = draw_normal_inputs(rng, n_rows)
    x = quantile_function(special.ndtr(latent))
    y = 0.5 * (x + z) + rng.normal(size=n_rows)
    return mask_column(np.c_[x, z, y], stats.zscore(z + y) - 0.75, rng)


def simulate_product(replicate, n_rows=200, column_index=0):
    rng = np.random.default_rng([replicate, n_rows])
    x, z = draw_normal_inputs(rng, n_rows)
    X_true = np.c_[x, z, 1 + 0.5 * (x + z + x * z) + rng.normal(size=n_rows)]
    log_odds = stats.zscore(np.delete(X_true, column_index, axis=1).sum(axis=1)) - 0.75
    return mask_column(X_true, log_odds, rng, column_index)


def simulate_logistic(replicate, n_rows=500):
    rng = np.random.default_rng(replicate)
    x, z = draw_normal_inputs(rng, n_rows)
    y = rng.random(n_rows) < special.expit(0.5 * (x + z + x * x) - 0.5)
    return mask_column(np.c_[x, z, y], stats.zscore(z + y) - 0.75, rng)


def simulate_cox(replicate, n_rows=500):
    rng = np.random.default_rng(replicate)
    x, z = draw_normal_inputs(rng, n_rows)
    event_times = rng.exponential(size=n_rows) * np.exp(-0.5 * (x + z + x * z))
    censoring_times = rng.exponential(2, n_rows)
    events = event_times < censoring_times
    X_true = np.c_[x, z, events, np.minimum(event_times, censoring_times)]
    return mask_column(X_true, stats.zscore(z + events) - 0.75, rng)


def simulate_auxiliary(replicate, n_rows=140):
    rng = np.random.default_rng(replicate)
    X_true = rng.normal(size=(n_rows, 20))
    X_true[:, 4] += 0.5 * X_true[:, :4].sum(axis=1)
    X_missing = X_true.copy()
    X_missing[:, :4][rng.random((n_rows, 4)) < 0.3] = np.nan
    return X_true, X_missing


def fit_linear(table, n_inputs=2):
    return fit_regression(table[:, :n_inputs], table[:, n_inputs])


def fit_product(table):
    x, z, y = table.T
    return fit_regression(np.c_[x, z, x * z], y)


def fit_logistic(table):
    x, z, y = table.T
    return fit_regression(np.c_[x, z, x * x], y, is_logistic=True)


def fit_cox(table):
    x, z, events, times = table.T
    return fit_cox_model(np.c_[x, z, x * z], events, times)


class Scenario(NamedTuple):
    simulate: Callable
    analyze: Callable
    formula: str
    true_values: dict

    def to_study(self, method="default", n_imputations=N_IMPUTATIONS):
        return Study(
            self.simulate,
            self.analyze,
            pd.Series(self.true_values),
            n_imputations,
            len(self.simulate(0)[0]) - len(self.true_values),
            imputation_params={"analysis": self.formula} if method == "declared" else {},
        )


SLOPES = {"x": 0.5, "z": 0.5}
PRODUCT_MODEL = fit_product, "x2 ~ x0 * x1", {"intercept": 1.0} | SLOPES | {"x:z": 0.5}
SCENARIOS = {
    "skewed": Scenario(
        simulate_skewed, fit_linear, "x2 ~ x0 + x1", {"intercept": 0.0, "x": 1.0, "z": -1.0}
    ),
    **{
        name: Scenario(
            partial(simulate_transformed, quantile_function),
            fit_linear,
            "x2 ~ x0 + x1",
            {"intercept": 0.0} | SLOPES,
        )
        for name, quantile_function in QUANTILE_FUNCTIONS.items()
    },
    "product": Scenario(simulate_product, *PRODUCT_MODEL),
    "outcome": Scenario(partial(simulate_product, column_index=2), *PRODUCT_MODEL),
    "logistic": Scenario(
        simulate_logistic,
        fit_logistic,
        "x2 ~ x0 + x1 + I(x0**2)",
        {"intercept": -0.5} | SLOPES | {"x^2": 0.5},
    ),
    "cox": Scenario(simulate_cox, fit_cox, "Surv(x3, x2) ~ x0 * x1", SLOPES | {"x:z": 0.5}),
    "auxiliary": Scenario(
        simulate_auxiliary,
        partial(fit_linear, n_inputs=4),
        "x4 ~ x0 + x1 + x2 + x3",
        {"intercept": 0.0} | dict.fromkeys(["x0", "x1", "x2", "x3"], 0.5),
    ),
}


def impute_with_cached_fits(imputers, study, samples):
    """Yield each replicate's imputations, keeping its fitted imputer in the dict `imputers`."""
    for seed, (_, X_missing) in enumerate(samples):
        with warnings.catch_warnings(action="ignore"):
            if seed not in imputers:
                imputers[seed] = GibbsImputer(random_state=seed).fit(X_missing)
            sample = partial(imputers[seed].sample_imputations, **study.imputation_params)
            result = time_call(sample, X_missing, study.n_imputations)
        yield result


def main(argv=None):
    methods = ["declared", "default"]
    parser = create_parser(__doc__, reads_data=False, scenarios=SCENARIOS, methods=methods)
    parser.add_argument("--repeats", type=int, default=500)
    parser.add_argument("--imputations", type=int, default=N_IMPUTATIONS)
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "analysis_models", ["scenario", "method", "estimand"])
    for name in args.scenarios:
        impute = partial(impute_with_cached_fits, {})
        for method in args.methods:
            study = SCENARIOS[name].to_study(method, args.imputations)
            summary = simulate_coverage(study, args.repeats, impute)
            store.save(*to_records(summary, [*SCORES, "seconds"], scenario=name, method=method))
    store.print("Pooled 95% intervals")


if __name__ == "__main__":
    main()
