"""Run as a script, this prints the kernels that `warm_up` does not compile."""

import pickle
import subprocess
import sys

import numpy as np
from numba.core.dispatcher import Dispatcher
from sklearn.datasets import load_wine

import skmbm


def collect_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("skmbm.")]
    return {
        candidate
        for module in modules
        for candidate in vars(module).values()
        if isinstance(candidate, Dispatcher)
    }


def find_callees(kernel):
    function = kernel.py_func
    referenced = [function.__globals__.get(name) for name in function.__code__.co_names]
    return {candidate for candidate in referenced if isinstance(candidate, Dispatcher)}


def run_estimators_on_wine():
    wine = load_wine(as_frame=True)
    X = wine.data.iloc[:, :4].astype(np.float32).assign(kind=wine.target.astype(str) + "th")
    X = X.mask(np.random.default_rng(0).random(X.shape) < 0.1)
    estimators = skmbm.GibbsImputer, skmbm.MarkovBlanketRegressor, skmbm.ParzenDensity
    for estimator in *estimators, skmbm.BayesianNetwork, skmbm.LatentClassModel:
        model = pickle.loads(pickle.dumps(estimator(random_state=0).fit(X, wine.data.hue)))
        model.score(X[:5], wine.data.hue[:5])
        if hasattr(model, "transform"):
            model.transform(X)


def find_uncompiled_kernels():
    skmbm.warm_up()
    signature_counts = {candidate: len(candidate.signatures) for candidate in collect_kernels()}
    # A cached kernel includes the code of its callees, which need no separate compilation.
    callees = set().union(*map(find_callees, signature_counts))
    run_estimators_on_wine()
    newly_compiled = {
        candidate
        for candidate in collect_kernels()
        if len(candidate.signatures) > signature_counts.get(candidate, 0)
    }
    return newly_compiled | {
        candidate for candidate in collect_kernels() - callees if not candidate.signatures
    }


def test_no_array_passes_between_kernels_with_and_without_reference_counts():
    calls = [(caller, callee) for caller in collect_kernels() for callee in find_callees(caller)]
    mixed_calls = [
        (caller, callee)
        for caller, callee in calls
        if caller.targetoptions.get("_nrt") != callee.targetoptions.get("_nrt")
    ]
    assert mixed_calls
    for caller, callee in mixed_calls:
        assert callee.targetoptions.get("_nrt") is False, caller
        assert callee.py_func.__annotations__["return"] in (None, int, float, np.uint64), callee


def test_warm_up_leaves_nothing_to_compile():
    assert subprocess.check_output([sys.executable, __file__], text=True).split() == []


if __name__ == "__main__":
    print(
        *(f"{candidate.__module__}.{candidate.__name__}" for candidate in find_uncompiled_kernels())
    )
