"""The slowest cases within the documented limits: many labels, many columns, full distributions.

Seconds are CPU time on one thread, with 20% of cells missing.
"""

import copy
import sys
from functools import partial

from threadpoolctl import threadpool_limits

from benchmarks.results import ResultStore, create_parser
from benchmarks.synthetic import make_low_rank_table, make_nonlinear_table
from benchmarks.timing import collect_timings
from skmbm import GibbsImputer, MarkovBlanketModel, MarkovBlanketRegressor, ParzenConditionalDensity
from tests.masking import mask_cells

MAX_REPEATED_SECONDS = 1.0  # A faster call is timed three times.


def prepare_many_labels():
    ranks = make_nonlinear_table(10_000, 20).argsort(axis=0).argsort(axis=0)
    imputer = GibbsImputer(categorical_features="all", random_state=0)
    return partial(imputer.fit_transform, mask_cells(ranks // 100, seed=1))


def prepare_many_columns():
    X = mask_cells(make_low_rank_table(300, 2000), seed=1)
    return partial(GibbsImputer(random_state=0).fit_transform, X)


def prepare_imputer_method(method):
    X = mask_cells(make_nonlinear_table(6000, 10), seed=1)
    return partial(getattr(GibbsImputer(random_state=0).fit(X[:5000]), method), X[5000:])


def prepare_predict_distribution():
    table = make_nonlinear_table(10_000, 10)
    X = mask_cells(table[:, 1:], seed=1)
    regressor = MarkovBlanketRegressor(random_state=0).fit(X[:5000], table[:5000, 0])
    return lambda: regressor.predict_distribution(X[5000:]).interval(0.9)


def prepare_log_density():
    table = make_nonlinear_table(21_000, 7)
    X = mask_cells(table[:, 1:], seed=1)
    y = table[:, 0]
    density = ParzenConditionalDensity(random_state=0).fit(X[1000:], y[1000:])
    return partial(density.log_density, X[:1000], y[:1000])


def prepare_model_call(function, shape=(500, 200)):
    X = mask_cells(make_low_rank_table(*shape), seed=1)
    model = MarkovBlanketModel(random_state=0).fit(X)
    return lambda: function(copy.copy(model), X)


# Each value does the untimed set-up and returns the call to time.
CORNERS = {
    "labels_10000x20x100": prepare_many_labels,
    "columns_300x2000": prepare_many_columns,
    "score_1000x10": partial(prepare_imputer_method, "score"),
    "transform_interval_1000x10": partial(prepare_imputer_method, "transform_interval"),
    "predict_distribution_5000": prepare_predict_distribution,
    "parzen_log_density_1000": prepare_log_density,
    "diagnose_400x20": partial(prepare_model_call, MarkovBlanketModel.diagnose, (400, 20)),
    "diagnose_imputations_400x20": partial(
        prepare_model_call, lambda model, X: model.diagnose(X).imputations, (400, 20)
    ),
    "diagnose_500x200": partial(prepare_model_call, MarkovBlanketModel.diagnose),
    "blankets_500x200": partial(prepare_model_call, lambda model, _: model.blankets_),
}


def main(argv=None):
    args = create_parser(__doc__, reads_data=False, corners=CORNERS).parse_args(argv)
    store = ResultStore(args.results, "corners", ["corner"])
    # Loads the kernels.
    GibbsImputer().fit_transform(mask_cells(make_nonlinear_table(200, 4) ** 3, seed=1))
    for name in args.corners:
        with threadpool_limits(1):
            call = CORNERS[name]()
            timings = collect_timings(call)
            if timings[0] < MAX_REPEATED_SECONDS:
                timings += collect_timings(call, n_repeats=2)
        store.save({"corner": name, "seconds": min(timings)})
        print(name, min(timings), file=sys.stderr, flush=True)
    store.print("CPU seconds")


if __name__ == "__main__":
    main()
