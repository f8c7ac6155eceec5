"""Coverage of pooled mixed-model intervals in simulations, beside mice's 2l.pan.

In `intercepts` and `slopes`, y depends on a row-level x and a group-level w. About 30% of x and of
y are masked, with a probability that depends on an auxiliary z, and w is masked in a fifth of the
groups. In `dropout`, patients drop out after a high y. `series` is autoregressive, with missing
runs. The other studies resample the groups of a public table, whose estimates are the true values.
No model is exact for them, so their analyses use robust standard errors.

Tables have the columns g (sorted group codes) and y, and may have t (time), x, w and z.
`complete_data` analyzes the unmasked table, and `no_groups` imputes without `groups` and `time`.
`benchmarks.coverage` defines the scores, except that the `bias` of the intraclass correlation `icc`
and of the autocorrelation `lag_one` is their mean difference from the unmasked table's.
"""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import expit
from threadpoolctl import threadpool_limits

from benchmarks import coverage
from benchmarks.analyses import fit_mixed_model, join_estimates
from benchmarks.peers import run_mice_script
from benchmarks.results import SKMBM, ResultStore, create_parser, print_table

N_IMPUTATIONS = 5
PUBLIC_COLUMNS = {
    "exam": {"g": "school", "y": "normexam", "x": "standLRT", "w": "schavg", "z": "sex"},
    "pupils": {"g": "schoolNR", "y": "langPOST", "x": "IQ_verb", "w": "schoolSES", "z": "aritPRET"},
    "pbcseq": {"g": "id", "t": "day", "y": "bili", "x": "albumin", "w": "age", "z": "edema"},
}


def mask_given_auxiliary(table, rng):
    z_score = (table.z - table.z.mean()) / table.z.std()
    masks = {
        name: rng.random(len(table)) < expit(sign * z_score - 1)
        for name, sign in (("x", 1), ("y", -1))
    }
    masks["w"] = (rng.random(table.g.max() + 1) < 0.2)[table.g]
    return table.assign(**{name: table[name].mask(mask) for name, mask in masks.items()})


def simulate_clusters(n_groups, group_size, has_slopes, rng):
    g = np.arange(n_groups * group_size) // group_size
    w, x_between, intercept, slope = rng.normal(size=(4, n_groups))[:, g]
    x_within, y_noise, z_noise = rng.normal(size=(3, len(g)))
    x = 0.3 * w + 0.45 * x_between + 0.85 * x_within
    y = 0.5 * x + 0.5 * w + 0.6 * intercept + 0.35 * has_slopes * slope * x + 0.8 * y_noise
    table = pd.DataFrame({"g": g, "y": y, "x": x, "w": w, "z": 0.3 * (x + y) + z_noise})
    return table, mask_given_auxiliary(table, rng)


def simulate_dropout(rng, n_patients=150, n_visits=6):
    g, t = np.divmod(np.arange(n_patients * n_visits), n_visits)
    intercept, slope = rng.normal(size=(2, n_patients))[:, g]
    w = g % 2
    y = intercept + (0.3 - 0.2 * w + 0.25 * slope) * t + 0.6 * rng.normal(size=len(g))
    drops_out = (rng.random(len(g)) < expit(np.roll(y, 1) - 2.5)) & (t > 0)
    missing_mask = drops_out.reshape(n_patients, -1).cumsum(axis=1).ravel() > 0
    table = pd.DataFrame({"g": g, "t": t, "y": y, "w": w})
    return table, table.assign(y=table.y.mask(missing_mask))


def simulate_series(rng, n_groups=20, group_size=40, autocorrelation=0.7):
    g, t = np.divmod(np.arange(n_groups * group_size), group_size)
    innovations = rng.normal(size=(2, n_groups, group_size))
    innovations[..., 1:] *= np.sqrt(1 - autocorrelation**2)
    x, noise = lfilter([1], [1, -autocorrelation], innovations).reshape(2, -1)
    y = 0.5 * x + 0.6 * rng.normal(size=n_groups)[g] + noise
    table = pd.DataFrame({"g": g, "t": t, "y": y, "x": x})
    run_starts = rng.random((len(g), 2)) < 0.08
    missing_mask = lfilter(np.ones(4), [1], run_starts, axis=0) > 0
    return table, table.assign(**table[["y", "x"]].mask(missing_mask))


def resample_groups(population, n_groups, rng):
    group_rows = population.groupby("g").indices
    sampled_rows = [group_rows[g] for g in rng.integers(len(group_rows), size=n_groups)]
    table = population.iloc[np.concatenate(sampled_rows)].reset_index(drop=True)
    table["g"] = np.repeat(np.arange(n_groups), list(map(len, sampled_rows)))
    return table, mask_given_auxiliary(table, rng)


def analyze_table(table, terms, random_slope, is_robust):
    """Return the coefficients of `terms`, `icc` and, given t, `lag_one`; and their variances."""
    columns = {name: table[name].to_numpy(float) for name in table}
    y = columns["y"]
    groups = table.g.to_numpy()
    analyses = []
    if terms:
        fixed = [np.prod([columns[name] for name in term.split("*")], axis=0) for term in terms]
        fit = fit_mixed_model(y, np.transpose(fixed), groups, columns.get(random_slope), is_robust)
        analyses.append((fit.estimates[1:], fit.variances[1:]))
    analyses.append((fit_mixed_model(y, np.empty((len(y), 0)), groups).icc, np.nan))
    if "t" in columns:
        same_group = groups[1:] == groups[:-1]
        analyses.append((np.corrcoef(y[1:][same_group], y[:-1][same_group])[0, 1], np.nan))
    return join_estimates(*analyses)


def create_study(simulate, coefficients, random_slope=None, is_robust=False):
    """Return the study of `simulate(rng)`; `coefficients` maps terms to their true values."""
    table, _ = simulate(np.random.default_rng(0))
    correlations = ["icc", "lag_one"] if "t" in table else ["icc"]
    return coverage.Study(
        lambda replicate: simulate(np.random.default_rng(replicate)),
        partial(
            analyze_table, terms=list(coefficients), random_slope=random_slope, is_robust=is_robust
        ),
        pd.Series(coefficients | dict.fromkeys(correlations, np.nan)),
        N_IMPUTATIONS,
        df_complete=table.g.max() - 1,
        imputer_params={"groups": "g", "time": "t" if "t" in table else None},
    )


def create_cluster_study(n_groups, group_size, has_slopes, data_directory):
    simulate = partial(simulate_clusters, n_groups, group_size, has_slopes)
    return create_study(simulate, {"x": 0.5, "w": 0.5}, "x" if has_slopes else None)


def create_public_study(name, n_groups, data_directory):
    columns = PUBLIC_COLUMNS[name]
    table = pd.read_csv(data_directory / f"{name}.csv")[list(columns.values())]
    table = table.set_axis(list(columns), axis=1).sort_values("g", kind="stable")
    table["g"] = pd.factorize(table.g)[0]
    if name == "exam":
        table["z"] = 1 * (table.z == "F")
    if name == "pbcseq":
        table = table.assign(y=np.log(table.y), t=table.t / 365.25)
    terms = ["x", "w", "t"] if "t" in table else ["x", "w"]
    random_slope = "t" if "t" in table else "x"
    estimates, _ = analyze_table(table, terms, random_slope, is_robust=True)
    coefficients = dict(zip(terms, estimates, strict=False))
    simulate = partial(resample_groups, table, n_groups)
    return create_study(simulate, coefficients, random_slope, is_robust=True)


# Each value takes the data directory and returns a study.
STUDIES = {
    "intercepts_30x20": partial(create_cluster_study, 30, 20, False),
    "intercepts_300x4": partial(create_cluster_study, 300, 4, False),
    "slopes_30x20": partial(create_cluster_study, 30, 20, True),
    "slopes_300x4": partial(create_cluster_study, 300, 4, True),
    "dropout": lambda _: create_study(simulate_dropout, {"t": 0.3, "w": 0, "t*w": -0.2}, "t"),
    "series": lambda _: create_study(simulate_series, {}),
    "exam": partial(create_public_study, "exam", 40),
    "pupils": partial(create_public_study, "pupils", 60),
    "pbcseq": partial(create_public_study, "pbcseq", 150),
}


def impute_without_groups(study, samples):
    return coverage.impute_with_skmbm(study._replace(imputer_params={}), samples)


def impute_with_mice(study, samples):
    """Run 2l.pan with group means and the analysis's random slope, and 2lonly.norm for w."""
    analysis = study.analyze.keywords
    for seed, (_, X_missing) in enumerate(samples):
        interaction = {"tw": X_missing.t * X_missing.w} if "t*w" in analysis["terms"] else {}
        script = f"""
            p <- make.predictorMatrix(d); slope <- '{analysis["random_slope"]}'
            method <- make.method(d); method[method != ''] <- '2l.pan'
            p[, intersect(c('x', 'y', 'z'), names(d))] <- 3
            if (slope == 'x') p['y', 'x'] <- p['x', 'y'] <- 4
            if (slope == 't') p['y', 't'] <- 2
            if (anyNA(d$w)) {{ method['w'] <- '2lonly.norm'; p['w', ] <- 1 }}
            p[, 'g'] <- -2; diag(p) <- 0; invisible(loadNamespace('pan'))
            seconds <- sum(system.time(imputed <- suppressWarnings(mice(d, m={N_IMPUTATIONS},
                method=method, predictorMatrix=p, seed={seed}, printFlag=FALSE)))[1:2])
            result <- cbind(complete(imputed, 'long'), seconds)"""
        stacked = run_mice_script(script, X_missing.assign(**interaction))
        yield [table[X_missing.columns] for _, table in stacked.groupby(".imp")], stacked.seconds[0]


METHODS = {
    SKMBM: coverage.impute_with_skmbm,
    "no_groups": impute_without_groups,
    coverage.COMPLETE_DATA: coverage.use_complete_data,
    "mice_2l": impute_with_mice,
}


def main(argv=None):
    parser = create_parser(__doc__, studies=STUDIES, methods=METHODS)
    parser.add_argument("--repeats", type=int, default=500)
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "groups_inference", ["study", "method", "estimand"])
    columns = ["bias", "std_error", "coverage", "seconds"]
    with threadpool_limits(1):
        for name, method in product(args.studies, args.methods):
            study = STUDIES[name](args.data_directory)
            summary = coverage.simulate_coverage(study, args.repeats, METHODS[method])
            summary["bias"] = summary.bias.fillna(summary.difference)
            store.save(*coverage.to_records(summary, columns, study=name, method=method))
    table = store.read().set_index(["study", "estimand", "method"]).sort_index()
    print_table("Pooled 95% intervals", table[["repeats", *columns]])


if __name__ == "__main__":
    main()
