import doctest
import pkgutil
from importlib import import_module

import pytest

import skmbm

MODULES = [
    import_module(module_info.name)
    for module_info in pkgutil.walk_packages(skmbm.__path__, "skmbm.")
]
EXAMPLES = [
    docstring_test
    for module in MODULES
    for docstring_test in doctest.DocTestFinder().find(module)
    if docstring_test.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_doctest_output_matches(example):
    assert doctest.DocTestRunner().run(example).failed == 0
