"""The scoreboards of `benchmarks.ablation`: skmbm alone, on the other benchmarks' problems.

A scoreboard maps case names to functions `(data_directory, size, seed)` that return a dict of
non-negative scores, where lower is better. `seed` affects the estimators and not the data.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import (
    analysis_models,
    boosters,
    groups_fills,
    groups_inference,
    imputation,
    problems,
    rules,
    studies,
    totals,
)
from benchmarks.coverage import impute_with_skmbm, simulate_coverage
from benchmarks.metrics import compute_crps, score_imputed_cells
from benchmarks.results import SKMBM
from benchmarks.rule_tables import NULL_KINDS, PLANTED, make_null_table, make_planted_table
from skmbm import GibbsImputer
from tests.masking import mask_cells


class Size(NamedTuple):
    max_rows: int
    n_repeats: int  # replicates of each simulation
    has_all_cases: bool


SIZES = {
    "small": Size(max_rows=900, n_repeats=2, has_all_cases=False),
    "medium": Size(max_rows=2500, n_repeats=10, has_all_cases=False),
    "large": Size(max_rows=6000, n_repeats=50, has_all_cases=True),
}


def score_fills(name, data_directory, size, seed):
    table = problems.read_table(data_directory, name)
    problem = problems.make_problem(table, max_rows=size.max_rows)
    imputer = GibbsImputer(random_state=seed).set_output(transform="pandas")
    X_imputed = imputer.fit_transform(problem.X_missing)
    scores = score_imputed_cells(problem.X_true, X_imputed, problem.X_missing.isna())
    intervals = imputation.evaluate_intervals(imputer, problem, size.max_rows // 3)
    return scores | {"interval_score": intervals["interval_score"]}


def score_totals(column, data_directory, size, seed):
    table = totals.load_table(data_directory, column).sample(frac=1, random_state=0)
    table = table[: size.max_rows].reset_index(drop=True)
    ratios = totals.compute_sum_ratios(table, column, n_draws=size.n_repeats, seed=seed)
    return {f"{output}_error": abs(ratios[output] - 1) for output in totals.OUTPUTS}


def score_predictions(name, data_directory, size, seed, missing_rate=0.0):
    task = boosters.load_task(data_directory, name, 2 * size.max_rows)
    model, X = boosters.create_model(SKMBM, task)
    X = mask_cells(X, missing_rate)
    model.set_params(random_state=seed).fit(X.iloc[: task.n_train], task.y.iloc[: task.n_train])
    X_test = X.iloc[task.n_train :]
    if not task.is_regression:
        return boosters.score_predictions(task, model.predict_proba(X_test))
    crps = compute_crps(task.y.iloc[task.n_train :], model.predict_distribution(X_test))
    return boosters.score_predictions(task, model.predict(X_test)) | {"crps": crps / task.y.std()}


def score_panel(name, data_directory, size, seed):
    panel = groups_fills.load_panel(data_directory, name, size.max_rows)
    imputer = groups_fills.create_imputer(seed, groups=panel.groups, time=panel.time)
    X_imputed = imputer.fit_transform(panel.X_missing)
    scores = score_imputed_cells(panel.X_true, X_imputed, panel.X_missing.isna())
    intervals = groups_fills.evaluate_intervals(imputer, panel)
    return scores | {"interval_score": intervals["interval_score"]}


def score_study(study, n_repeats, seed):
    """Return the absolute paired bias and the miscoverage, as means over the estimands."""
    impute = partial(impute_with_skmbm, first_seed=seed * n_repeats)
    summary = simulate_coverage(study, n_repeats, impute)
    return {
        "bias": summary.paired_bias.abs().mean(),
        "miscoverage": 1 - summary.coverage.mean(),
        "width": summary.width_ratio.mean(),
        "correlation_error": summary.difference[summary.coverage.isna()].abs().mean(),
    }


def score_group_study(name, data_directory, size, seed):
    return score_study(groups_inference.STUDIES[name](data_directory), size.n_repeats // 2, seed)


def score_population(name, data_directory, size, seed):
    study = studies.Population(data_directory, studies.DESIGNS[name]).to_study()
    return score_study(study, size.n_repeats, seed)


def score_simulation(name, data_directory, size, seed):
    return score_study(analysis_models.SCENARIOS[name].to_study(), size.n_repeats, seed)


def score_draws(name, data_directory, size, seed):
    table = problems.read_table(data_directory, name)
    problem = problems.make_problem(table, max_rows=size.max_rows // 2)
    return imputation.evaluate_draws(
        GibbsImputer(random_state=seed).fit(problem.X_missing), problem
    )


def score_planted_rule(kind, data_directory, size, seed):
    """Fit a table with three outliers, and score the rows without one."""
    shape = size.max_rows // 2, 4
    X_clean, _ = make_planted_table(kind, *shape, np.random.default_rng(0))
    rng = np.random.default_rng(0)
    table, names = make_planted_table(kind, *shape, rng, n_outliers=3)
    X_missing = mask_cells(problems.normalize_dtypes(table), seed=rng)
    imputer = GibbsImputer(random_state=seed).set_output(transform="pandas")
    X_imputed = imputer.fit_transform(X_missing)
    columns = sorted(names)
    is_clean = (table[columns] == X_clean[columns]).all(axis=1)
    scores = score_imputed_cells(
        X_clean.loc[is_clean, columns], X_imputed[is_clean], X_missing[is_clean].isna()
    )
    detections = [
        rules.is_planted_rule_detected(kind, setting, rng)
        for setting in size.n_repeats * rules.POWER_SETTINGS[:3]
    ]
    return scores | {"miss_rate": 1 - np.mean(detections)}


def score_null_tables(data_directory, size, seed):
    rng = np.random.default_rng(0)
    detections = [
        bool(rules.detect_rules(make_null_table(kind, *shape, 0.7, rng)))
        for kind in NULL_KINDS
        for shape in size.n_repeats * [(20, 5), (50, 10), (100, 40), (300, 10)]
    ]
    return {"false_positive_rate": np.mean(detections)}


def score_declared_rule(name, data_directory, size, seed):
    return score_study(rules.STUDIES[name], size.n_repeats // 2, seed)


def create_cases(score_case, names):
    return {name: partial(score_case, name) for name in names}


CASES = {
    "fills": create_cases(score_fills, problems.TABLES),
    "totals": create_cases(score_totals, totals.COLUMNS),
    "predictions": create_cases(score_predictions, boosters.DATASETS)
    | {"wine_red, masked": partial(score_predictions, "wine_red", missing_rate=0.2)},
    "groups": create_cases(score_panel, groups_fills.TABLES)
    | {f"{name}, pooled": partial(score_group_study, name) for name in groups_inference.STUDIES},
    "studies": create_cases(score_population, studies.DESIGNS)
    | create_cases(score_simulation, analysis_models.SCENARIOS)
    | {f"{name}, draws": partial(score_draws, name) for name in problems.TABLES},
    "rules": create_cases(score_planted_rule, PLANTED)
    | create_cases(score_declared_rule, rules.STUDIES)
    | {"no rule": score_null_tables},
}
# The cases of the sizes without `has_all_cases`.
QUICK_CASES = {
    "fills": ["boston", "concrete", "california", "abalone", "penguins", "titanic", "adult"],
    "totals": ["capital_loss", "PIP3"],
    "predictions": ["california", "lectures", "males", "adult", "titanic", "wine_red, masked"],
    "groups": ["pupils", "pbcseq", "gapminder", "electricity", "slopes_30x20, pooled"],
    "studies": ["adult", "sachs", "lognormal", "product", "auxiliary", "titanic, draws"],
    "rules": [*PLANTED, "censored", "derived product", "no rule"],
}


def run_scoreboard(scoreboard, data_directory, size, seed=0):
    """Return the scores of `scoreboard` that are not NaN, keyed by (score, case)."""
    cases = CASES[scoreboard]
    return {
        (score, case): value
        for case in (cases if size.has_all_cases else QUICK_CASES[scoreboard])
        for score, value in cases[case](data_directory, size, seed).items()
        if not np.isnan(value)
    }
