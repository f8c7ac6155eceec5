"""Fitted models of every estimator class, their synthetic datasets and their seeded outputs.

``python tests/storage/fixtures.py N`` adds the members that ``formatN.zip`` lacks. Run it only with
a release that writes format N. Add fixtures freely, but never change a stored one or its dataset.

Archive members: ``NAME.pickle``, ``NAME.joblib`` (for some), ``NAME.npz`` from
`collect_predictions`, and ``NAME.outputs.npz`` from `collect_outputs` (since format 2).
"""

import io
import pickle
import sys
import warnings
import zipfile
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd
import polars as pl
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import skmbm

N_TRAIN, N_QUERY = 120, 12
MAX_IMPORTANCE_COLUMN_COUNT = 20  # Permutation importances take quadratic time.
CONVERTERS = {"numpy": pd.DataFrame.to_numpy, "pandas": pd.DataFrame, "polars": pl.from_pandas}


class Dataset(NamedTuple):
    X_train: Any
    X_query: Any
    y_train: np.ndarray
    y_query: np.ndarray


class Fixture(NamedTuple):
    estimator: Any
    dataset_name: str
    library: str = "pandas"
    class_edges: tuple[float, ...] = ()  # Thresholds of y for a multiclass target.
    is_weighted: bool = False

    @property
    def is_tall(self):
        return self.dataset_name.startswith("tall")

    def load_dataset(self):
        dataset = make_dataset(self.dataset_name, self.library)
        if not is_classifier(self.estimator):
            return dataset
        y_train, y_query = (
            np.digitize(y, self.class_edges) if self.class_edges else np.where(y > 1, "yes", "no")
            for y in dataset[2:]
        )
        return dataset._replace(y_train=y_train, y_query=y_query)

    def fit(self):
        dataset = self.load_dataset()
        weights = 1.0 + np.arange(len(dataset.y_train)) % 3
        options = {"sample_weight": weights} if self.is_weighted else {}
        return clone(self.estimator).fit(dataset.X_train, dataset.y_train, **options)


def make_dataset(name, library="pandas"):
    # Unlike Generator's, RandomState's streams are the same in every NumPy release.
    rng = np.random.RandomState(0)
    match name:
        case "tall":
            frame, y, n_train = make_skewed_table(rng, 12_000)
        case "tall_wrapped":  # With `estimator` set, a predictor stores up to 50,000 rows.
            frame, y, n_train = make_skewed_table(rng, 52_000)
            frame = frame.drop(columns="town")
        case "skewed":
            frame, y, n_train = make_skewed_table(rng, 500)
        case "informative":
            frame, y, n_train = make_skewed_table(rng, 1000)
            frame = frame.drop(columns="town")
        case "constraints":
            frame, y, n_train = make_constrained_table(rng)
        case "survey":
            frame, y, n_train = make_survey_table(rng)
        case "schools" | "panel":
            frame, y, n_train = make_grouped_table(rng, has_time=name == "panel")
        case "wide":
            frame, y, n_train = make_wide_table(rng)
        case "many_labels":
            frame, y, n_train = make_high_cardinality_table(rng)
        case "series":
            frame, y, n_train = make_periodic_table(rng)
        case "levels":
            frame, y, n_train = make_grouped_table(rng, has_time=False)
            district = np.arange(len(frame)) // 40
            frame = frame.assign(district=district, b=frame.b + 3 * np.sin(2 * district))
        case "meter":
            frame, y, n_train = make_meter_table(rng)
        case "relations":
            frame, y, n_train = make_related_table(rng)
        case _:
            frame, y, n_train = make_small_table(rng, name)
    convert = CONVERTERS[library]
    return Dataset(convert(frame[:n_train]), convert(frame[n_train:]), y[:n_train], y[n_train:])


def mask_cells(frame, rng, missing_rate=0.12):
    return frame.mask(rng.rand(*frame.shape) < missing_rate)


def make_small_table(rng, name):
    n_rows = N_TRAIN + N_QUERY
    a = rng.normal(size=n_rows)
    group = rng.randint(3, size=n_rows)
    b = 2 * a + group + 0.3 * rng.normal(size=n_rows)
    columns = {"a": a, "b": b, "c": rng.poisson(2, n_rows) * 7.3}
    y = b + 0.3 * rng.normal(size=n_rows)
    if name == "labels":
        columns = {
            column: np.where(rng.rand(n_rows) < 0.8, group, rng.randint(3, size=n_rows))
            for column in "pqrs"
        }
    if name == "mixed":
        columns["town"] = np.array(["Oslo", "Bergen", "Tromsø"])[group]
    if name == "ruled":
        columns |= {"total": a + b, "cost": np.exp(y), "later": a + rng.exponential(1, n_rows)}
        columns |= {"even": 1.0 * (group == 1), "odd": 1.0 * (group != 1), "copy": a}
    frame = mask_cells(pd.DataFrame(columns), rng)
    if name == "visits":
        person, day = np.divmod(np.arange(n_rows), 6)
        frame = frame.assign(b=frame.b + 3 * np.sin(person), person=person, day=day, age=person % 7)
    if name == "dated":
        days = pd.to_timedelta(np.rint(100 + 20 * a), "D")
        frame = frame.assign(
            day=pd.Timestamp("2020") + days,
            moment=pd.Timestamp("2020", tz="Europe/Oslo") + days / 7,
            stay=days,
            grade=pd.Categorical.from_codes(group, ["low", "mid", "high"], ordered=True),
            count=pd.array(rng.poisson(3, n_rows), "Int64"),
            flag=a > 0,
            fixed=1.5,
        )
    return frame, y, N_TRAIN


def make_skewed_table(rng, n_train):
    """Make a lognormal target, a categorical input and informative missingness in column b.

    The 60 query rows are 20 complete, 20 incomplete and 20 outside the training range.
    """
    n_rows = n_train + 60
    a, b = rng.normal(size=(2, n_rows)).round(1)
    town = rng.randint(4, size=n_rows)
    log_y = 0.5 * a + 0.5 * np.sin(2 * b) + 0.2 * town * (a > 0) + 0.2 * rng.normal(size=n_rows)
    missing_mask = rng.rand(n_rows, 3) < 0.1
    missing_mask[n_train:] = False
    missing_mask[-40:-20] = (np.arange(20)[:, None] % 7 + 1) >> np.arange(3) & 1
    missing_mask[-6:, 1] = True
    a[-20:] = np.linspace(5, 12, 20).round(1) * np.tile([1, -1], 10)
    b[-20:-14] = [6, -6, 9, -9, 20, -20]
    frame = pd.DataFrame({"a": a, "b": b, "town": np.array(list("wxyz"))[town]})
    return frame.mask(missing_mask), np.exp(log_y + 0.6 * missing_mask[:, 1]).round(1), n_train


def make_constrained_table(rng):
    """Make columns for `ProductIdentity`, `OneHot`, `Order` and both forms of `Determines`."""
    n_rows = 330
    width, height = rng.uniform(2, 9, (2, n_rows)).round(2)
    start = rng.uniform(0, 100, n_rows).round(1)
    category, town = rng.randint(3, size=n_rows), rng.randint(6, size=n_rows)
    is_employed = rng.rand(n_rows) < 0.6
    columns = {
        "width": width,
        "height": height,
        "area": (width * height).round(4),
        "start": start,
        "end": (start + rng.exponential(10, n_rows)).round(1),
        **{f"is_{index}": 1.0 * (category == index) for index in range(3)},
        "town": np.array(list("uvwxyz"))[town],
        "region": np.array(["north", "south"])[town % 2],
        "job": np.where(is_employed, "yes", "no"),
        "hours": is_employed * rng.uniform(10, 50, n_rows).round(1),
    }
    return mask_cells(pd.DataFrame(columns), rng, 0.08), width, 300


def make_survey_table(rng):
    """Make a column, wage, that applies only where the column employed is true."""
    n_rows = N_TRAIN + N_QUERY
    age = rng.uniform(20, 60, n_rows).round()
    is_employed = rng.rand(n_rows) < 0.6
    wage = np.where(is_employed, (age + rng.gamma(4, 3, n_rows)).round(1), np.nan)
    frame = pd.DataFrame({"age": age, "employed": pd.array(is_employed, "boolean"), "wage": wage})
    return mask_cells(frame, rng, 0.2), age, N_TRAIN


def make_grouped_table(rng, has_time):
    """Make 26 groups of 10 rows, with labels that are constant or correlated within a group."""
    group, step = np.divmod(np.arange(260), 10)
    effect = rng.normal(size=26)[group]
    if has_time:
        effect += 0.4 * rng.normal(size=(26, 10)).cumsum(axis=1).ravel()
    a = rng.normal(size=260).round(2)
    state = np.digitize(rng.normal(size=26)[group] + 0.3 * rng.normal(size=260), [-0.5, 0.5])
    columns = {
        "a": a,
        "b": (a + 2 * effect + 0.3 * rng.normal(size=260)).round(2),
        "state": np.array(["low", "mid", "high"])[state],
        "sector": np.array(["public", "private"])[group % 2],
    }
    frame = mask_cells(pd.DataFrame(columns), rng).assign(group=[f"g{index}" for index in group])
    return frame.assign(step=step) if has_time else frame, a, 235


def make_periodic_table(rng):
    """Make one hourly series with a trend and a daily cycle."""
    hour = np.arange(384)
    a = 3 * np.sin(2 * np.pi * hour / 24) + hour / 100 + 0.3 * rng.normal(size=len(hour))
    b = 0.5 * a + 0.2 * rng.normal(size=len(hour)).cumsum()
    frame = mask_cells(pd.DataFrame({"a": a, "b": b}).round(2), rng, 0.2)
    return frame.assign(time=pd.Timestamp("2020") + pd.to_timedelta(hour, "h")), a, 336


def make_meter_table(rng):
    """Make daily rows with ISO dates, a weekly cycle, a rising meter and a circular column."""
    day = np.arange(154)
    usage = (5 + 4 * (day % 7 > 4) + rng.exponential(0.5, len(day))).round(2)
    wind = (30 * np.sin(day / 5) + 8 * rng.normal(size=len(day))).round() % 360
    frame = pd.DataFrame({"usage": usage, "meter": usage.cumsum().round(2), "wind": wind})
    dates = pd.date_range("2020", periods=len(day)).strftime("%Y-%m-%d")
    return mask_cells(frame, rng).assign(date=dates), usage + rng.normal(size=len(day)), 140


def make_related_table(rng):
    """Make a logarithm, a square, a bracket and a percentage with a recurring maximum."""
    age = rng.uniform(18, 80, 212).round()
    wage = rng.lognormal(3 + age / 100, 0.4).round(2)
    columns = {
        "age": age,
        "age_squared": age**2,
        "wage": wage,
        "log_wage": np.log(wage).round(4),
        "bracket": np.array(["young", "middle", "old"])[np.digitize(age, [35, 60])],
        "percent": np.minimum(60 + age / 2 + 10 * rng.normal(size=len(age)), 100).round(1),
    }
    return mask_cells(pd.DataFrame(columns), rng), wage, 200


def make_wide_table(rng):
    """Make more numeric columns than one mixture models, so that they are partitioned."""
    factors = rng.normal(size=(34, 2))
    values = factors @ rng.normal(size=(2, 260)) + 0.3 * rng.normal(size=(34, 260))
    frame = pd.DataFrame(values.round(1)).add_prefix("x")
    return mask_cells(frame, rng, 0.03), factors[:, 0], 30


def make_high_cardinality_table(rng):
    """Make a categorical column of 300 labels, each with an effect on column b."""
    label = rng.randint(300, size=1212)
    a = rng.normal(size=len(label)).round(1)
    b = (a + rng.normal(size=300)[label] + 0.3 * rng.normal(size=len(label))).round(1)
    frame = pd.DataFrame({"a": a, "b": b, "shop": pd.Categorical(label)})
    return mask_cells(frame, rng), (b + a**2).round(1), 1200


def make_fixtures():
    def seed(estimator_class):
        return lambda *args, **kwargs: estimator_class(*args, random_state=0, **kwargs)

    imputer = seed(skmbm.GibbsImputer)
    blanket_model = seed(skmbm.MarkovBlanketModel)
    regressor = seed(skmbm.MarkovBlanketRegressor)
    classifier = seed(skmbm.MarkovBlanketClassifier)
    conditional_density = seed(skmbm.ParzenConditionalDensity)
    density = seed(skmbm.ParzenDensity)
    network = seed(skmbm.BayesianNetwork)
    latent_model = seed(skmbm.LatentClassModel)

    specs = {}
    for library in CONVERTERS:
        mixed = "numbers" if library == "numpy" else "mixed"
        specs |= {
            f"imputer_{library}": (imputer(), mixed, library),
            f"blanket_model_{library}": (blanket_model(), mixed, library),
            f"regressor_{library}": (regressor(), mixed, library),
            f"classifier_{library}": (classifier(), mixed, library),
            f"conditional_density_{library}": (conditional_density(), mixed, library),
            f"density_{library}": (density(), mixed, library),
            f"table_network_{library}": (network(), "labels", library),
            f"parzen_network_{library}": (network(), mixed, library),
            f"latent_classes_{library}": (latent_model(3), "labels", library),
        }
    for family in "linear", "mixture", "parzen":
        specs[f"imputer_{family}"] = imputer(conditional=family), "mixed"
        specs[f"regressor_{family}"] = regressor(conditional=family), "numbers", "numpy"
    by_column = {"a": Ridge(), "b": "linear", "c": "parzen", "town": LogisticRegression()}
    bounded = imputer(min_value={"a": -1}, add_indicator=True).set_output(transform="pandas")
    label_edges = [("cause", "p"), ("cause", "q"), ("cause", "r"), ("r", "s")]
    numeric_edges = [("cause", "a"), ("cause", "b"), ("b", "c")]
    declared = {"derived": {8: itemgetter(0)}, "censored": {4: (None, 0.001)}, "passthrough": [2]}
    specs |= {
        "imputer_estimator": (imputer(conditional=Ridge()), "numbers", "numpy"),
        "imputer_by_column": (imputer(conditional=by_column), "mixed"),
        "imputer_blankets": (imputer(blankets={"b": ["a", "town"]}), "mixed", "polars"),
        "imputer_bounded": (bounded, "numbers"),
        "imputer_dated_pandas": (imputer(), "dated"),
        "imputer_dated_polars": (imputer(), "dated", "polars"),
        "imputer_unseeded": (skmbm.GibbsImputer(), "numbers", "numpy"),
        "regressor_wrapping": (regressor(Ridge()), "numbers"),
        "classifier_wrapping": (classifier(LogisticRegression()), "numbers", "numpy"),
        "conditional_density_trend": (conditional_density(trend="linear"), "mixed"),
        "conditional_density_plain": (conditional_density(trend=None), "numbers", "numpy"),
        "density_dated": (density(), "dated"),
        "table_network_hidden": (network(label_edges, hidden={"cause": 3}), "labels"),
        "parzen_network_hidden": (network(numeric_edges, hidden={"cause": 2}), "numbers"),
        "imputer_ruled": (imputer(), "ruled"),
        "imputer_declared_numpy": (imputer(**declared), "ruled", "numpy"),
        "imputer_grouped": (imputer(groups="person", time="day"), "visits"),
        "density_skewed": (density(), "ruled"),
        "latent_measurements": (latent_model(2), "mixed"),
        "pipeline": (make_pipeline(imputer(), StandardScaler(), LinearRegression()), "numbers"),
        "imputer_constraints": (imputer(), "constraints"),
        "imputer_applies": (imputer(applies={"wage": itemgetter("employed")}), "survey"),
        "imputer_groups_only": (imputer(groups="group"), "schools"),
        "imputer_time_only": (imputer(time="time"), "series"),
        "imputer_panel": (imputer(groups="group", time="step"), "panel"),
        "blanket_model_panel": (blanket_model(groups="group", time="step"), "panel"),
        "regressor_skewed": (regressor(), "skewed"),
        "classifier_multiclass": (classifier(), "skewed", "pandas", (0.8, 1.6)),
        "regressor_tall": (regressor(), "tall"),
        "classifier_tall": (classifier(), "tall"),
        "classifier_tall_multiclass": (classifier(), "tall", "pandas", (0.8, 1.6)),
        "regressor_tall_wrapping": (regressor(Ridge()), "tall_wrapped"),
        "classifier_wrapping_informative": (classifier(LogisticRegression()), "informative"),
        "regressor_wide": (regressor(conditional="mixture"), "wide"),
        "regressor_many_labels": (regressor(), "many_labels"),
        # Since format 3.
        "imputer_levels": (imputer(groups=["district", "group"]), "levels"),
        "imputer_meter": (imputer(time="date", periodic={"wind": 360}), "meter"),
        "imputer_calendar": (imputer(), "meter"),
        "imputer_relations": (imputer(), "relations"),
        "imputer_weighted": (imputer(), "mixed", "pandas", (), True),
        "regressor_time": (regressor(), "meter"),
        "classifier_groups": (classifier(groups="group"), "schools"),
    }
    return {name: Fixture(*spec) for name, spec in specs.items()}


FIXTURES = make_fixtures()


@cache
def fit_fixture(name):
    """Return a fitted model that tests share, and must not modify."""
    return FIXTURES[name].fit()


def to_column_arrays(outputs):
    """Split each output into float or str arrays, keyed by ``"{name}.{column_index}"``."""
    arrays = {}
    for name, output in outputs.items():
        array = np.atleast_1d(output.to_pandas() if isinstance(output, pl.DataFrame) else output)
        for index, column in enumerate(array.reshape(len(array), -1).T if array.size else ()):
            is_numeric = all(isinstance(cell, int | float) for cell in column.tolist())
            arrays[f"{name}.{index}"] = column.astype(float if is_numeric else str)
    return arrays


def collect_predictions(model, dataset):
    """Return the outputs of the main prediction methods on `dataset.X_query`."""
    X = dataset.X_query
    methods = ["predict", "predict_proba", "score_samples"]
    methods += [] if isinstance(model, Pipeline) else ["transform"]
    outputs = {name: getattr(model, name)(X) for name in methods if hasattr(model, name)}
    if hasattr(model, "predict_distribution"):
        outputs["interval"] = model.predict_distribution(X).interval(0.9)
    if hasattr(model, "query"):
        distribution = model.query(X, 1)
        is_label = isinstance(distribution, skmbm.LabelDistribution)
        outputs["query"] = distribution.probabilities if is_label else distribution.interval(0.9)
    if hasattr(model, "sample"):
        outputs["sample"] = model.sample(5, random_state=1)
    return to_column_arrays(outputs)


def summarize_distribution(distribution):
    if isinstance(distribution, skmbm.LabelDistribution):
        return np.column_stack([distribution.probabilities, distribution.entropy()])
    mean = distribution.mean()
    statistics = [mean, distribution.std(), distribution.median(), *distribution.interval(0.8)]
    statistics += [distribution.cdf(mean), distribution.logpdf(mean)]
    return np.column_stack([*statistics, distribution.rvs(random_state=1)])


def flatten_output(name, value):
    """Yield `(name, array-like)` for each leaf of nested dicts and named tuples."""
    if isinstance(value, dict) or hasattr(value, "_asdict"):
        # By position: the fields of a named tuple may be renamed.
        for index, item in enumerate(value.values() if isinstance(value, dict) else value):
            yield from flatten_output(f"{name}.{index}", item)
    else:
        yield name, value


def collect_outputs(model, dataset):
    """Return the seeded outputs of the methods that read fitted state, and the fitted arrays."""
    X_train, X, _, y = dataset
    outputs = {}
    if hasattr(model, "score"):
        outputs["score"] = model.score(X, y)
    if isinstance(model, Pipeline):
        return collect_predictions(model, dataset) | to_column_arrays(outputs)
    for name in "transform_std", "predict_log_proba":
        if hasattr(model, name):
            outputs[name] = getattr(model, name)(X)
    for name in (
        *("bounds_", "classes_", "bandwidth_", "slopes_", "edges_"),
        *("weights_", "profiles_", "means_", "std_devs_", "log_likelihood_"),
    ):
        if hasattr(model, name):
            outputs[name] = getattr(model, name)
    if X.shape[1] <= MAX_IMPORTANCE_COLUMN_COUNT and hasattr(model, "feature_importances_"):
        outputs["feature_importances_"] = model.feature_importances_
    if hasattr(model, "get_feature_names_out"):
        outputs["get_feature_names_out"] = model.get_feature_names_out()
    if hasattr(model, "rules_"):
        outputs["rules_"] = [str(rule) for rule in model.rules_]
    if hasattr(model, "predict_distribution"):
        outputs["predict_distribution"] = summarize_distribution(model.predict_distribution(X))
    if hasattr(model, "log_density"):
        outputs["log_density"] = model.log_density(X, y)
    if hasattr(queried_model := getattr(model, "model_", model), "query") and (
        queried_model.n_features_in_ == model.n_features_in_
    ):
        for index in range(3):
            outputs[f"query_{index}"] = summarize_distribution(queried_model.query(X, index))
    if isinstance(model, skmbm.BayesianNetwork):
        edges = model.to_networkx().edges(data="weight", default=1.0)
        outputs["to_networkx"] = np.array([(str(a), str(b), w) for a, b, w in edges], object)
        outputs["blankets_"] = [str(list(inputs)) for inputs in model.blankets_.values()]
    if hasattr(model, "log_evidence") and (
        isinstance(model, skmbm.LatentClassModel) or len(model.tables_) == len(model.parents_)
    ):
        outputs["log_evidence"] = float(model.log_evidence(X_train))
    match model:
        case skmbm.GibbsImputer():
            outputs["transform_interval"] = dict(enumerate(model.transform_interval(X)))
        case skmbm.LatentClassModel():
            outputs["standard_errors"] = model.standard_errors(X_train)
            outputs["likelihood_ratio_test"] = model.likelihood_ratio_test(X_train, 3)
    leaves = dict(leaf for item in outputs.items() for leaf in flatten_output(*item))
    return collect_predictions(model, dataset) | to_column_arrays(leaves)


def serialize_arrays(arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def extend_archive(path):
    with zipfile.ZipFile(path, "a", zipfile.ZIP_LZMA) as archive:
        members = set(archive.namelist())
        if "unfitted.pickle" not in members:
            unfitted = skmbm.GibbsImputer(n_chains=5, random_state=0)
            archive.writestr("unfitted.pickle", pickle.dumps(unfitted))
        for name, fixture in FIXTURES.items():
            dataset = fixture.load_dataset()
            if f"{name}.pickle" in members:
                model = pickle.loads(archive.read(f"{name}.pickle"))
            else:
                model = fixture.fit()
                archive.writestr(f"{name}.pickle", pickle.dumps(model))
                if name.endswith("pandas"):
                    buffer = io.BytesIO()
                    joblib.dump(model, buffer)
                    archive.writestr(f"{name}.joblib", buffer.getvalue())
            for suffix, collect in ("npz", collect_predictions), ("outputs.npz", collect_outputs):
                if f"{name}.{suffix}" not in members:
                    archive.writestr(f"{name}.{suffix}", serialize_arrays(collect(model, dataset)))


if __name__ == "__main__":
    warnings.simplefilter("error", skmbm.RefitWarning)
    extend_archive(Path(__file__).with_name(f"format{sys.argv[1]}.zip"))
