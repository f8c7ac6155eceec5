import copy
import inspect
import io
import pickle
import subprocess
import sys
import warnings
import zipfile
from collections import Counter
from datetime import date
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from fixtures import (
    FIXTURES,
    MAX_IMPORTANCE_COLUMN_COUNT,
    collect_outputs,
    collect_predictions,
    fit_fixture,
    make_dataset,
)
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

import skmbm
from skmbm.models.blanket.table_model import TableModel

RELEASED_FORMATS = 1, 2, 3
ARCHIVES = {
    number: zipfile.ZipFile(Path(__file__).with_name(f"format{number}.zip"))
    for number in RELEASED_FORMATS
}
STORED_MODELS = [
    (number, name)
    for number, archive in ARCHIVES.items()
    for name in FIXTURES
    if f"{name}.pickle" in archive.namelist()
]
BLANKET_PREFIXES = "imputer", "blanket", "regressor", "classifier", "pipeline"
# These methods fit new models to the stored rows on each call, so their outputs follow the release.
REFITTED_OUTPUTS = "sample", "diagnose", "blankets_", "to_networkx", "score_cells", "score_samples"
# Format 2 scored a rounded value by its point density, and not over its rounding interval.
ROUNDED_OUTPUTS = "score", "score_cells", "score_samples"
SMALL_FIXTURES = [name for name, fixture in FIXTURES.items() if not fixture.is_tall]


def load_and_count_refits(load, *args, **kwargs):
    """Return `load(*args, **kwargs)` and the number of `RefitWarning`s that it emitted."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        model = load(*args, **kwargs)
    return model, sum(w.category is skmbm.RefitWarning for w in caught_warnings)


def load_pickle(format_number, name):
    return load_and_count_refits(pickle.loads, ARCHIVES[format_number].read(f"{name}.pickle"))


def load_arrays(format_number, member):
    return dict(np.load(io.BytesIO(ARCHIVES[format_number].read(member))))


def assert_outputs_equal(actual, expected, tolerance=0.0):
    for key, array in expected.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(actual[key], array, tolerance, tolerance, err_msg=key)
        else:
            np.testing.assert_array_equal(actual[key], array, err_msg=key)


def mask_densities_at_atoms(outputs):
    """Blank `cdf(mean)` and `logpdf(mean)` where the mean is on an atom, where they jump.

    Their values there depend on the last bit of the mean.
    """
    if "predict_distribution.6" not in outputs:
        return outputs
    mean, lower, upper = (outputs[f"predict_distribution.{index}"] for index in (0, 3, 4))
    is_on_atom = np.isclose(mean, lower, 1e-12, 0) & np.isclose(mean, upper, 1e-12, 0)
    keys = "predict_distribution.5", "predict_distribution.6"
    return outputs | {key: np.where(is_on_atom, np.nan, outputs[key]) for key in keys}


def find_corrected_outputs(model):
    """Return the keys of the outputs in which format 2 ignored the bounds of `model`."""
    if not isinstance(model, skmbm.GibbsImputer):
        return set()
    bounded_columns = np.flatnonzero(np.isfinite(model.bounds_).any(axis=0))
    keys = {f"transform_std.{index}" for index in bounded_columns}
    return keys if model.min_value is None else keys | {"score.0"}


def assert_outputs_close_after_refit(actual, expected):
    for key, array in expected.items():
        if key.startswith(("transform", "predict")) and array.dtype.kind == "f":
            assert np.abs(actual[key] - array).mean() <= 0.25 * array.std() + 1e-9, key
        elif key.startswith(("transform", "predict")):
            assert np.mean(actual[key] == array) >= 0.75, key


def restore_estimator(cls, state):
    model = cls.__new__(cls)
    model.__setstate__(state)
    return model


def test_each_released_format_has_an_archive():
    archive_names = sorted(path.name for path in Path(__file__).parent.glob("*.zip"))
    assert archive_names == [f"format{number}.zip" for number in RELEASED_FORMATS]


@pytest.mark.parametrize(("format_number", "name"), STORED_MODELS)
def test_stored_model_reproduces_its_outputs(format_number, name, tmp_path):
    fixture = FIXTURES[name]
    dataset = fixture.load_dataset()
    model, n_refits = load_pickle(format_number, name)
    is_grouped = any(map(fixture.estimator.get_params().get, ("groups", "time")))
    assert n_refits == {1: name.startswith(BLANKET_PREFIXES), 2: is_grouped}.get(format_number, 0)
    collect = collect_predictions if format_number == 1 else collect_outputs
    actual = collect(model, dataset)
    expected = load_arrays(format_number, f"{name}.npz")
    if n_refits:
        assert_outputs_close_after_refit(actual, expected)
    else:
        if format_number > 1:
            expected = load_arrays(format_number, f"{name}.outputs.npz") | expected
        refitted = REFITTED_OUTPUTS if name.startswith(BLANKET_PREFIXES) else "edge_strength"
        expected = {key: array for key, array in expected.items() if not key.startswith(refitted)}
        if dataset.X_query.shape[1] > MAX_IMPORTANCE_COLUMN_COUNT:
            expected.pop("feature_importances_.0", None)
        if format_number == 2:
            for key in find_corrected_outputs(model):
                expected.pop(key, None)
        if format_number == 2 and hasattr(model, "score_cells"):
            expected = {k: a for k, a in expected.items() if k.split(".")[0] not in ROUNDED_OUTPUTS}
        # float32 sums differ between processors.
        assert_outputs_equal(*map(mask_densities_at_atoms, (actual, expected)), 1e-4)
    assert repr(model) == repr(clone(model))
    if name != "pipeline" and format_number == 1:
        assert model.notes_ == []

    # A second refit is slow, so one input library stands for all.
    is_repeated = not n_refits or name.endswith(("pandas", "panel"))
    if is_repeated and f"{name}.joblib" in ARCHIVES[format_number].namelist():
        path = ARCHIVES[format_number].extract(f"{name}.joblib", tmp_path)
        mapped_model, n_joblib_refits = load_and_count_refits(joblib.load, path, mmap_mode="r")
        assert n_joblib_refits == n_refits
        assert_outputs_equal(actual, collect_predictions(mapped_model, dataset))


@pytest.mark.parametrize("name", ["imputer_pandas", "imputer_constraints", "imputer_panel"])
@pytest.mark.parametrize("format_number", RELEASED_FORMATS[1:])
def test_stored_imputer_supports_the_methods_that_fit_new_models(format_number, name):
    imputer, _ = load_pickle(format_number, name)
    X = FIXTURES[name].load_dataset().X_train
    assert all(table.notna().all(axis=None) for table in imputer.sample_imputations(X, 2))
    assert np.isfinite(imputer.score_cells(X[:3], relative=True)).any()
    if name == "imputer_pandas":
        assert "a" in imputer.model_.blankets_["b"]
        assert np.isfinite(imputer.model_.diagnose(X, n_chains=4, n_sweeps=8).error).all()


@pytest.mark.parametrize("name", ["imputer_panel", "blanket_model_panel"])
def test_format_2_refits_only_the_grouped_layer(name):
    with patch.object(TableModel, "fit", side_effect=AssertionError):
        estimator, n_refits = load_pickle(2, name)
    model = getattr(estimator, "model_", estimator)
    assert n_refits == 1
    assert model._grouped.table_model is model.core_


def test_format_1_keeps_a_wrapped_estimator_and_its_noise():
    name = "regressor_wrapping"
    dataset = FIXTURES[name].load_dataset()
    is_complete = dataset.X_query.notna().all(axis=1).to_numpy()
    actual = collect_predictions(load_pickle(1, name)[0], dataset)
    expected = load_arrays(1, f"{name}.npz")
    np.testing.assert_allclose(actual["predict.0"][is_complete], expected["predict.0"][is_complete])
    key = f"interval.{is_complete.argmax()}"
    np.testing.assert_allclose(actual[key], expected[key], rtol=1e-6)


def test_format_1_rows_are_restored_to_the_original_units():
    model, _ = load_pickle(1, "imputer_dated_pandas")
    expected = model.schema_.encode(make_dataset("dated").X_train)
    np.testing.assert_allclose(model.model_.core_.rows, expected, rtol=1e-11, atol=1e-11)
    np.testing.assert_array_equal(model.model_.core_.rows == 0, expected == 0)


@pytest.mark.parametrize("format_number", RELEASED_FORMATS)
def test_stored_unfitted_estimator_can_be_fitted(format_number):
    model, n_refits = load_pickle(format_number, "unfitted")
    assert n_refits == 0
    assert repr(model) == "GibbsImputer(n_chains=5, random_state=0)"
    assert not np.isnan(model.fit_transform(make_dataset("numbers", "numpy").X_train)).any()


@pytest.mark.parametrize(
    "name", [name for name in SMALL_FIXTURES if not name.endswith(("numpy", "linear", "mixture"))]
)
def test_new_model_round_trips_through_joblib_and_skops(name, tmp_path):
    model = fit_fixture(name)
    dataset = FIXTURES[name].load_dataset()
    expected = collect_predictions(model, dataset)
    joblib.dump(model, tmp_path / "model")
    data = skops.io.dumps(model)
    untrusted = skops.io.get_untrusted_types(data=data)
    allowed_prefixes = "skmbm.estimators.", "operator.itemgetter"
    assert all(type_name.startswith(allowed_prefixes) for type_name in untrusted), untrusted
    with warnings.catch_warnings(action="error", category=skmbm.RefitWarning):
        loaded_models = [
            joblib.load(tmp_path / "model", mmap_mode="r"),
            skops.io.loads(data, trusted=untrusted),
        ]
    for loaded in loaded_models:
        assert_outputs_equal(collect_predictions(loaded, dataset), expected)


def test_newer_format_is_rejected():
    state = skmbm.GibbsImputer().__getstate__() | {"skmbm_format": 99, "skmbm_version": "7.0"}
    with pytest.raises(ValueError, match=r"GibbsImputer.*newer release, skmbm 7\.0.*Upgrade"):
        restore_estimator(skmbm.GibbsImputer, state)


def test_model_loads_without_its_data_frame_library(tmp_path):
    models = [fit_fixture(name) for name in FIXTURES if name.endswith(("pandas", "polars"))]
    X = make_dataset("numbers").X_train
    parameters = {"missing_values": pd.NA, "categorical_features": X.columns[2:]}
    models.append(skmbm.GibbsImputer(**parameters).fit(X))
    (tmp_path / "models").write_bytes(pickle.dumps(models))
    script = (
        "import sys; sys.modules.update(pandas=None, polars=None, pyarrow=None); import pickle;"
        "*_, last = pickle.load(open(sys.argv[1], 'rb'));"
        "print(last.transform([[1, float('nan'), 7.3]]).round()[0, 1])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "models"], text=True)
    assert 2 <= float(output) <= 4


def test_column_names_and_labels_of_any_type_round_trip():
    labels = [date(2020, 1, 1), Decimal("1.5"), b"x", (1, 2), pd.Timedelta(1, "D"), "a"]
    X = pd.DataFrame({("a", 1): labels * 5, pd.Timestamp("2020"): np.arange(30.0), 7: 1})
    latent_model = skmbm.LatentClassModel(2, random_state=0).fit(X.iloc[:, [0, 2]])
    for model in latent_model, skmbm.ParzenDensity().fit(X):
        data = skops.io.dumps(model)
        loaded = skops.io.loads(data, trusted=skops.io.get_untrusted_types(data=data))
        assert loaded.schema_.columns == model.schema_.columns


def test_deepcopy_preserves_shared_references_without_a_refit():
    frozen = FrozenEstimator(FIXTURES["regressor_numpy"].fit())
    copied, n_refits = load_and_count_refits(copy.deepcopy, frozen)
    assert n_refits == 0
    assert copied.estimator.model_._rows is copied.estimator.model_.core_.rows


def test_class_names_are_unique():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("skmbm.")]
    name_counts = Counter(
        name
        for module in modules
        for name, cls in vars(module).items()
        if inspect.isclass(cls) and cls.__module__ == module.__name__
    )
    assert [name for name, count in name_counts.items() if count > 1] == []
