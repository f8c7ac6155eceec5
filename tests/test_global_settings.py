"""Process-wide settings do not change any output."""

import multiprocessing
import pickle
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from joblib.parallel import ThreadingBackend
from sklearn import clone, config_context
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skmbm
from skmbm._runtime import parallel

rng = np.random.default_rng(0)
y = rng.normal(size=96)
X = pd.DataFrame(y[:, None] + 0.5 * rng.normal(size=(96, 3)), columns=list("abc"))
X = X.assign(c=(X.c > 0) * 1.0).mask(rng.random(X.shape) < 0.1).assign(site=np.arange(96) // 8)

SCALED_RIDGE = make_pipeline(StandardScaler(), Ridge())
HIDDEN_NODE_OPTIONS = {"edges": [("cause", "a"), ("cause", "b")], "hidden": {"cause": 2}}
ESTIMATORS = {
    "imputer": skmbm.GibbsImputer(),
    "grouped imputer": skmbm.GibbsImputer(groups="site"),
    "imputer with an estimator": skmbm.GibbsImputer(conditional={"a": SCALED_RIDGE, "b": "parzen"}),
    "blanket model": skmbm.MarkovBlanketModel(),
    "regressor": skmbm.MarkovBlanketRegressor(),
    "wrapped regressor": skmbm.MarkovBlanketRegressor(SCALED_RIDGE),
    "classifier": skmbm.MarkovBlanketClassifier(),
    "wrapped classifier": skmbm.MarkovBlanketClassifier(LogisticRegression()),
    "density": skmbm.ParzenDensity(),
    "conditional density": skmbm.ParzenConditionalDensity(),
    "network": skmbm.BayesianNetwork(),
    "network with a hidden node": skmbm.BayesianNetwork(**HIDDEN_NODE_OPTIONS),
    "latent classes": skmbm.LatentClassModel(2),
}


class PicklingBackend(ThreadingBackend):
    """Pickles each task and its result as a pool of processes does, without starting any."""

    supports_sharedmem = False

    def submit(self, task, callback=None):
        def run_task():
            return pickle.loads(pickle.dumps(pickle.loads(serialized_task)()))

        serialized_task = pickle.dumps(task)
        return super().submit(run_task, callback)


SETTINGS = {
    "routing": partial(config_context, enable_metadata_routing=True),
    "pandas": partial(config_context, transform_output="pandas"),
    "threads": partial(parallel_config, n_jobs=2),
    "pickled tasks": partial(parallel_config, PicklingBackend(), n_jobs=2),
}


def collect_outputs(name):
    target = y > 0 if "classifier" in name else y
    model = clone(ESTIMATORS[name]).set_params(random_state=0).fit(X, target)
    outputs = [model.score(X[:16], target[:16])]
    for method in "transform", "predict":
        if hasattr(model, method):
            outputs.append(getattr(model, method)(X))
    if hasattr(model, "sample_imputations"):
        outputs += model.sample_imputations(X, 2)
    if name == "blanket model":
        outputs += [[len(inputs) for inputs in model.blankets_.values()], model.sample(2)]
        outputs.append(model.diagnose(X, n_chains=4, n_sweeps=8).error)
    return np.concatenate([np.ravel(np.asarray(output, float)) for output in outputs])


collect_default_outputs = cache(collect_outputs)


@pytest.fixture
def fork_start_method():
    """Use the fork start method, so that each pool avoids repeating the imports."""
    original_method = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(original_method, force=True)


@pytest.mark.usefixtures("fork_start_method")
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_pool_of_processes_does_not_change_outputs():
    expected = collect_default_outputs("imputer")
    with parallel_config("multiprocessing", n_jobs=2):
        np.testing.assert_allclose(collect_outputs("imputer"), expected, rtol=1e-9)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_global_setting_does_not_change_outputs(name, setting):
    expected = collect_default_outputs(name)
    with SETTINGS[setting]():
        np.testing.assert_allclose(collect_outputs(name), expected, rtol=1e-9)


def test_n_jobs_of_parallel_config_is_used(monkeypatch):
    pool_sizes = []
    original_parallel = parallel.Parallel
    monkeypatch.setattr(
        parallel, "Parallel", lambda n, **k: pool_sizes.append(n) or original_parallel(n, **k)
    )
    with parallel_config(n_jobs=2):
        skmbm.GibbsImputer(random_state=0).fit(X)
    assert set(pool_sizes) == {2}


def test_the_pickling_backend_rejects_a_closure():
    with SETTINGS["pickled tasks"](), pytest.raises(pickle.PicklingError):
        parallel.Workers().map(lambda item: item, [0, 1], "closures")
