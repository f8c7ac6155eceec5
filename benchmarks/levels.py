"""Coverage of pooled slopes in a three-level simulation, and the cost of grouped imputations.

There are 30 schools of 4 classes of 6 pupils. y depends on a pupil's x, a class's w and a school's
v, and on intercepts of the class and the school. About 30% of x and of y are masked, with a
probability that depends on an auxiliary z; w is masked in a fifth of the classes and v in a fifth
of the schools. The analysis is the three-level model, fitted by REML. `one_level` imputes with the
classes alone, and `no_groups` without `groups`. `benchmarks.coverage` defines the scores.
"""

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit
from threadpoolctl import threadpool_limits

from benchmarks import coverage
from benchmarks.results import ResultStore, create_parser, print_table

N_IMPUTATIONS = 5
SHAPE = 30, 4, 6  # schools, classes in a school, pupils in a class
SLOPES = pd.Series({"x": 0.5, "w": 0.4, "v": 0.4})
METHODS = {"levels": ["school", "classroom"], "one_level": "classroom", "no_groups": None}


def simulate_schools(replicate):
    rng = np.random.default_rng(replicate)
    classroom = np.arange(np.prod(SHAPE)) // SHAPE[2]
    school = classroom // SHAPE[1]
    v, *school_effects = rng.normal(size=(4, SHAPE[0]))[:, school]
    class_effects = rng.normal(size=(3, SHAPE[0] * SHAPE[1]))[:, classroom]
    noise = rng.normal(size=(3, len(school)))
    w = 0.3 * v + 0.5 * school_effects[0] + 0.8 * class_effects[0]
    x = 0.2 * (v + w) + 0.4 * school_effects[1] + 0.3 * class_effects[1] + 0.8 * noise[0]
    y = np.c_[x, w, v] @ SLOPES.to_numpy() + 0.5 * school_effects[2] + 0.4 * class_effects[2]
    y += 0.8 * noise[1]
    z = 0.3 * (x + y) + noise[2]
    table = pd.DataFrame({"school": school, "classroom": classroom, "y": y, "x": x, "w": w})
    table = table.assign(v=v, z=z)
    masks = {
        "x": rng.random(len(z)) < expit(z - 1),
        "y": rng.random(len(z)) < expit(-z - 1),
        "w": (rng.random(classroom.max() + 1) < 0.2)[classroom],
        "v": (rng.random(SHAPE[0]) < 0.2)[school],
    }
    return table, table.assign(**{name: table[name].mask(mask) for name, mask in masks.items()})


def analyze_schools(table):
    """Return the slopes and their variances. A balanced design has three error strata."""
    values = np.c_[np.ones(len(table)), table[[*SLOPES.index, "y"]]].reshape(*SHAPE, -1)
    class_means = values.mean(axis=2, keepdims=True)
    school_means = class_means.mean(axis=1, keepdims=True)
    strata = [
        np.broadcast_to(stratum, values.shape).reshape(len(table), -1)
        for stratum in (values - class_means, class_means - school_means, school_means)
    ]
    grams = np.array([stratum.T @ stratum for stratum in strata])
    dimensions = -np.diff([len(table), SHAPE[0] * SHAPE[1], SHAPE[0], 0])

    def compute_gram(log_variances):
        return np.tensordot(np.exp(-log_variances), grams, 1)

    def compute_deviance(log_variances):
        pivots = np.linalg.cholesky(compute_gram(log_variances)).diagonal() ** 2
        return dimensions @ log_variances + np.log(pivots[:-1]).sum() + pivots[-1]

    gram = compute_gram(minimize(compute_deviance, [0.0, 0.5, 2.0], tol=1e-3).x)
    covariance = np.linalg.inv(gram[:-1, :-1])
    return (covariance @ gram[:-1, -1])[1:], covariance.diagonal()[1:]


def main(argv=None):
    parser = create_parser(__doc__, reads_data=False, methods=METHODS)
    parser.add_argument("--repeats", type=int, default=300)
    args = parser.parse_args(argv)
    store = ResultStore(args.results, "levels", ["method", "estimand"])
    columns = ["bias", "paired_bias", "std_error", "coverage", "complete_coverage", "seconds"]
    with threadpool_limits(1):
        for method in args.methods:
            study = coverage.Study(
                simulate_schools,
                analyze_schools,
                SLOPES,
                N_IMPUTATIONS,
                df_complete=SHAPE[0] - 2,
                imputer_params={"groups": METHODS[method], "passthrough": ["school", "classroom"]},
            )
            summary = coverage.simulate_coverage(study, args.repeats)
            store.save(*coverage.to_records(summary, columns, method=method))
    table = store.read().set_index(["estimand", "method"]).sort_index()
    print_table("Pooled 95% intervals", table[["repeats", *columns]])


if __name__ == "__main__":
    main()
