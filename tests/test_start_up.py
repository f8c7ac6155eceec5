import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import FunctionType

import numba
import numpy as np

import skmbm
from skmbm._runtime import jit
from skmbm.models.mixture.em import _accumulate_statistics

IMPORT_SCRIPT = """
import sys
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    import skmbm
optional = {"dask", "matplotlib", "networkx", "pgmpy", "polars", "statsmodels"}
print(len(recorder.buffer), sorted(optional & set(sys.modules)))
"""


def test_importing_compiles_nothing_and_needs_no_extra():
    assert (
        subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT], text=True).strip() == "0 []"
    )


def test_kernel_without_cache_directory_runs_and_reports_compilation(monkeypatch, capsys):
    monkeypatch.setattr(jit._NOTICE, "is_printed", False)
    namespace = {"__name__": "skmbm.without_a_file"}
    exec("def double(x): return 2 * x", namespace)
    assert jit.kernel(namespace["double"])(4) == 8
    assert "compiling" in capsys.readouterr().err


JIT_DISABLED_SCRIPT = """
import skmbm
try:
    skmbm.GibbsImputer().fit([[1, 2], [3, 4], [5, 7]])
except RuntimeError as error:
    print(error)
"""


def test_disabled_jit_allows_import_and_raises_on_fit():
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    actual = subprocess.check_output(
        [sys.executable, "-c", JIT_DISABLED_SCRIPT], text=True, env=environment
    )
    assert "cannot run with NUMBA_DISABLE_JIT" in actual


def test_compiling_a_function_of_another_library_prints_nothing(monkeypatch, capsys):
    monkeypatch.setattr(jit._NOTICE, "is_printed", False)
    namespace = {}  # Without __name__, the function's __module__ is None.
    exec("def triple(x): return 3 * x", namespace)
    assert numba.njit(namespace["triple"])(2) == 6
    assert capsys.readouterr().err == ""


def add_one(x):
    return x + 1


def compile_add_one():
    """Return a new kernel, as another process would create it, after one call."""
    compiled = jit.kernel(FunctionType(add_one.__code__, globals()))
    assert compiled(1) == 2
    return compiled


def test_read_only_cache_is_loaded(monkeypatch, tmp_path):
    def raise_permission_error(*args, **kwargs):
        raise PermissionError

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "")
    assert not compile_add_one().stats.cache_hits
    # File modes do not restrict root, so Numba's test for write access is made to fail.
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_permission_error)
    compiled = compile_add_one()
    assert compiled.stats.cache_hits
    assert compiled(0.5) == 1.5  # A new signature compiles, although it cannot be saved.


def test_kernels_contain_no_separate_copy_of_a_callee():
    """Such copies make results differ between the compiling process and later ones."""
    rows = np.random.default_rng(0).normal(size=(40, 2))
    skmbm.GibbsImputer().fit(rows)
    (overload,) = _accumulate_statistics.overloads.values()
    names = [function.name for function in overload.library._get_module_for_linking().functions]
    assert any("_accumulate_statistics" in name for name in names)
    assert not any("compute_posterior" in name for name in names)


def test_changing_a_callee_in_another_file_invalidates_the_cached_caller(tmp_path):
    package = tmp_path / "skmbm"
    source = Path(jit.__file__).parent
    shutil.copytree(source, package / "_runtime", ignore=shutil.ignore_patterns("__pycache__"))
    (package / "__init__.py").touch()
    header = "from skmbm._runtime.jit import kernel\n"
    caller = "from skmbm.callee import inner\n@kernel\ndef outer(): return inner()"
    (package / "caller.py").write_text(header + caller)
    script = "from skmbm.caller import outer; print(outer(), len(outer.stats.cache_hits))"
    actual = []
    for return_value in 1, 1, 22:
        (package / "callee.py").write_text(f"{header}@kernel\ndef inner(): return {return_value}")
        actual.append(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split())
    assert actual == [[b"1", b"0"], [b"1", b"1"], [b"22", b"0"]]


def test_version_matches_the_changelog():
    changelog = (Path(__file__).parent.parent / "CHANGELOG.md").read_text("utf-8")
    assert re.search(r"^## (\S+)", changelog, re.MULTILINE)[1] == skmbm.__version__
