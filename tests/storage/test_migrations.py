"""Field validation, the migration machinery and the conditions of a refit."""

import io
import pickle
import subprocess
import sys
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
from fixtures import FIXTURES, collect_predictions, fit_fixture, make_dataset
from test_storage import (
    ARCHIVES,
    SMALL_FIXTURES,
    STORED_MODELS,
    assert_outputs_close_after_refit,
    assert_outputs_equal,
    load_and_count_refits,
    load_arrays,
    load_pickle,
    restore_estimator,
)

import skmbm
from skmbm.storage import fields, format2
from skmbm.storage.format1 import placeholders
from skmbm.storage.packing import Packer
from skmbm.storage.records import EXTRA_KEY, NOT_CONVERTIBLE, TYPE_KEY, drop_fields, map_records

FORMAT_1_NAMES = [name for number, name in STORED_MODELS if number == 1]


class CustomImputer(skmbm.GibbsImputer):
    pass


class StateRecorder:
    """Receives an estimator's stored state in place of the estimator."""

    def __setstate__(self, state):
        self.state = state


class StateUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        is_estimator = module.startswith("skmbm.estimators.")
        return StateRecorder if is_estimator else super().find_class(module, name)


class PlaceholderUnpickler(pickle.Unpickler):
    """Loads format 1 as if no current class had kept its name and module."""

    def find_class(self, module, name):
        path = module.removeprefix("skmbm.")
        if name in placeholders.CLASSES.get(path, ()):
            return placeholders.create_placeholder(path, name)
        assert not module.startswith("skmbm.") or module.startswith("skmbm.estimators.")
        return super().find_class(module, name)


class FieldUsage(NamedTuple):
    fields_by_class: dict[str, set[str]]
    extra_attributes: set[str]


def read_format_2_state(name):
    return StateUnpickler(io.BytesIO(ARCHIVES[2].read(f"{name}.pickle"))).load().state


def collect_field_usage(models):
    usage = FieldUsage(defaultdict(set), set())

    def add_record(record):
        if record[TYPE_KEY][0].isupper():
            usage.fields_by_class[record[TYPE_KEY]].update(drop_fields(record, TYPE_KEY))
        if EXTRA_KEY in record:
            usage.extra_attributes.update(name for name, _ in record[EXTRA_KEY]["items"])
        return record

    for model in models:
        map_records(model.__getstate__()["record"], add_record)
    return usage


def test_migrated_format_2_has_the_classes_and_fields_of_new_models():
    names = [name for name in SMALL_FIXTURES if name != "pipeline"]
    expected = collect_field_usage(map(fit_fixture, names))
    actual = collect_field_usage(
        load_pickle(2, name)[0] for name in names if (2, name) in STORED_MODELS
    )
    # A migration runs no new search, so new models have further classes and optional attributes.
    for type_name, field_names in actual.fields_by_class.items():
        differences = field_names ^ expected.fields_by_class[type_name]
        optional_names = fields.ESTIMATOR_ATTRIBUTES.get(type_name, ("", ""))[1].split()
        assert differences <= set(optional_names) - field_names, type_name
    # Any other name here is missing from `fields.ESTIMATOR_ATTRIBUTES` or from `format2.layout`.
    assert actual.extra_attributes == expected.extra_attributes == {"_sklearn_output_config"}
    for type_name, field_names in expected.fields_by_class.items():
        is_estimator = EXTRA_KEY in field_names
        assert is_estimator or fields.get_declared_fields(fields.find_class(type_name)), type_name


def test_migrated_format_1_has_no_undeclared_attributes():
    models = (load_pickle(1, name)[0] for name in FORMAT_1_NAMES if name != "pipeline")
    assert collect_field_usage(models).extra_attributes == {"_sklearn_output_config"}


def test_lazily_computed_results_are_declared_and_stored():
    regressor = FIXTURES["regressor_linear"].fit()
    importances = regressor.feature_importances_
    blankets = regressor.model_.blankets_
    assert collect_field_usage([regressor]).extra_attributes == set()
    loaded = pickle.loads(pickle.dumps(regressor))
    assert vars(loaded).keys() == vars(regressor).keys()
    np.testing.assert_array_equal(loaded.feature_importances_, importances)
    assert loaded.model_.blankets_ == blankets


def test_format_2_drops_lazily_computed_results():
    state = read_format_2_state("regressor_linear")
    state["record"]["_importances"] = np.zeros(3)
    state["record"]["model_"]["_learned"] = {TYPE_KEY: "cache", "value": None}
    model = restore_estimator(skmbm.MarkovBlanketRegressor, state)
    assert collect_field_usage([model]).extra_attributes == set()
    assert model.feature_importances_.sum() == pytest.approx(1)


@pytest.mark.parametrize("name", ["imputer_panel", "regressor_wrapping", "table_network_pandas"])
def test_every_unknown_or_missing_field_is_an_error(name):
    model = fit_fixture(name)
    state = model.__getstate__()

    def assert_rejected(type_name, edit, message):
        record = map_records(state["record"], lambda r: edit(r) if r[TYPE_KEY] == type_name else r)
        with pytest.raises(ValueError, match=f"stored {type_name}: {message}"):
            restore_estimator(type(model), state | {"record": record})

    for type_name, field_names in collect_field_usage([model]).fields_by_class.items():
        assert_rejected(type_name, lambda r: r | {"unexpected": 1}, "unknown field 'unexpected'")
        if EXTRA_KEY in field_names:
            field_names -= {
                EXTRA_KEY,
                *fields.get_estimator_attributes(getattr(skmbm, type_name))[1],
            }
        for field in field_names:
            assert_rejected(
                type_name, lambda r, f=field: drop_fields(r, f), f"missing field '{field}'"
            )


def test_user_and_scikit_learn_attributes_round_trip():
    model = CustomImputer(conditional="linear").set_output(transform="pandas")
    model.fit(make_dataset("numbers").X_train)
    model.metadata = {"run": 7, "schema": model.schema_}
    model.model_.version_ = "a"
    loaded = pickle.loads(pickle.dumps(model))
    assert vars(loaded).keys() == vars(model).keys()
    assert loaded.metadata["schema"] is loaded.schema_
    assert loaded.model_.version_ == "a"
    assert loaded._sklearn_output_config == {"transform": "pandas"}


def test_user_attributes_of_format_2_are_kept():
    state = read_format_2_state("imputer_linear")
    state["record"]["metadata"] = Packer().pack({"run": 7})
    assert restore_estimator(CustomImputer, state).metadata == {"run": 7}


def test_renames_precede_conversions_and_reach_subclasses_and_nested_models(monkeypatch):
    field_renames = {
        "TableEstimator": {"notes_": "messages_"},
        "MarkovBlanketModel": {"_seed": "_random_seed"},
        "Column": {"name": "title"},
    }
    conversions = {
        "Field": lambda record: record | {"title": record["title"].upper()},
        "Schema": lambda record: record | {"titles": [c["title"] for c in record["columns"]]},
    }
    monkeypatch.setattr(format2, "CLASS_RENAMES", {"Column": "Field"})
    monkeypatch.setattr(format2, "FIELD_RENAMES", field_renames)
    monkeypatch.setattr(format2, "CONVERSIONS", conversions)
    state = read_format_2_state("imputer_linear")
    record = format2.upgrade(state["record"] | {TYPE_KEY: "GibbsImputer"})
    assert record["schema_"]["titles"] == ["A", "B", "C", "TOWN"]
    assert record["schema_"] is record["model_"]["schema_"]
    assert {"messages_", "_random_seed"} <= record["model_"].keys()
    with pytest.raises(ValueError, match="stored CustomImputer: unknown field 'messages_'"):
        restore_estimator(CustomImputer, state)


def mark_not_convertible(monkeypatch, type_name, attribute):
    convert = format2.CONVERSIONS.get(type_name, dict)
    monkeypatch.setitem(
        format2.CONVERSIONS, type_name, lambda r: convert(r) | {attribute: NOT_CONVERTIBLE}
    )


@pytest.mark.parametrize("name", ["imputer_panel", "regressor_pandas", "classifier_wrapping"])
def test_state_that_is_not_convertible_is_refitted(name, monkeypatch):
    mark_not_convertible(monkeypatch, "MarkovBlanketModel", "core_")
    model, n_refits = load_pickle(2, name)
    assert n_refits == 1
    dataset = FIXTURES[name].load_dataset()
    actual = collect_predictions(model, dataset)
    assert_outputs_close_after_refit(actual, load_arrays(2, f"{name}.npz"))
    # A stored panel keeps reading later rows, and a wrapped estimator keeps its coefficients.
    if name == "regressor_pandas":
        assert_outputs_equal(actual, collect_predictions(fit_fixture(name), dataset), 1e-4)


@pytest.mark.parametrize("name", ["regressor_tall", "classifier_tall"])
def test_predictor_that_stores_a_sample_is_never_refitted(name, monkeypatch):
    mark_not_convertible(monkeypatch, "MarkovBlanketModel", "core_")
    with pytest.raises(ValueError, match="stores only a sample of its training rows"):
        load_pickle(2, name)


@pytest.mark.parametrize("name", ["regressor_tall_wrapping", "regressor_skewed", "imputer_panel"])
def test_refit_is_allowed_if_the_stored_rows_are_all_that_were_used(name):
    assert format2.has_all_training_rows(read_format_2_state(name)["record"])


def test_refit_does_not_subsample_the_stored_rows():
    X = np.random.default_rng(0).normal(size=(50_500, 2))
    model = skmbm.MarkovBlanketModel(conditional="linear", rules=None, random_state=0).fit(X)
    assert len(model.core_.rows) < len(X)
    model._rows = X
    model._weights = np.ones(len(X))
    model._refit()
    np.testing.assert_array_equal(model.core_.rows, X)


@pytest.mark.parametrize(
    "name", [name for name in FORMAT_1_NAMES if not name.endswith(("numpy", "polars"))]
)
def test_format_1_needs_no_current_class_at_its_old_path(name):
    unpickler = PlaceholderUnpickler(io.BytesIO(ARCHIVES[1].read(f"{name}.pickle")))
    model, _ = load_and_count_refits(unpickler.load)
    assert type(model) is type(FIXTURES[name].estimator)


def test_current_classes_at_format_1_paths_can_receive_the_pickled_state():
    for path, classes in placeholders.CLASSES.items():
        for name, field_names in classes.items():
            cls = getattr(sys.modules[f"skmbm.{path}"], name)
            assert cls.__name__ == placeholders.create_placeholder(path, name).__name__
            assert len(getattr(cls, "_fields", ())) == len(field_names.split()), (path, name)


def test_class_lookup_imports_lazily_imported_modules():
    script = (
        "import sys, skmbm.storage.fields as fields;"
        "assert 'skmbm.table.adapters.pandas' not in sys.modules;"
        "print(fields.find_class('PandasTable').__module__)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == "skmbm.table.adapters.pandas"
    with pytest.raises(ValueError, match="no class called 'Unknown'"):
        fields.find_class("Unknown")
