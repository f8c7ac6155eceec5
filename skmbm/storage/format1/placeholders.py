"""Placeholder classes under the qualified names that a pickle of format 1 looks up.

`CLASSES` lists every such name but the estimators', so no current class or module has to keep its
name or path. If a current module does have a class under a listed name, pickle loads into that
class instead, and only its `__dict__` or its tuple items are read. It must then be the same kind
of class: a named tuple of the same length, or a class with a `__dict__`.
"""

import sys
from collections import namedtuple
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

# Module -> {class name: field names of a named tuple, or "" for any other class}.
CLASSES = {
    "blanket.blend": {"TriedBlend": ""},
    "blanket.gate": {"Gate": "biases slopes"},
    "blanket.model": {"Blanket": ""},
    "blanket.parzen_table": {"ConditionalTable": "", "Frame": "scaling active", "JointTable": ""},
    "blanket.recipe": {
        "Own": "column family inputs",
        "Recipe": "family own widths chains seed targets",
    },
    "blanket.support": {"Support": "bounds whole ends values"},
    "blanket.table_model": {"TableModel": ""},
    "conditionals.bandwidth": {"Widths": "fixed scale max_kernels max_queries"},
    "conditionals.boosting": {"Boosted": ""},
    "conditionals.expert": {"ExpertConditional": ""},
    "conditionals.features": {"Features": "columns labels fills telling drawn"},
    "conditionals.neighbours": {
        "Neighbours": "",
        "Store": "inputs outputs log_weights groups rows summaries",
    },
    "conditionals.parzen": {"Kernels": "", "ParzenConditional": ""},
    "conditionals.signal": {"SignalConditional": ""},
    "conditionals.trees": {"Trees": "features thresholds values"},
    "distributions": {"GaussianMixtures": "weights means scales"},
    "evidence.model": {"Layout": ""},
    "mixture.em": {"Prior": "pooled_rows ridge label_rows"},
    "mixture.ensemble": {"Ensemble": ""},
    "mixture.gaussian": {"Gaussian": ""},
    "mixture.indicators": {"Indicators": "layout owners centres scales homes signs portions"},
    "mixture.posterior": {"Mixtures": "log_weights means precisions log_labels starts dof"},
    "mixture.warp": {"Warp": "active knots images"},
    "network.declarations": {"Nodes": ""},
    "network.elimination": {
        "Families": "n_states elimination children_first starts members strides table_starts"
    },
    "network.models": {"DiscreteModel": "", "ParzenModel": ""},
    "network.nodes": {"Network": ""},
    "network.tables": {"TableNetwork": ""},
    "prediction.calibration": {
        "LabelStack": "powers",
        "NumberStack": "share factors typical weights width",
    },
    "prediction.stack": {"Stack": "", "TreeExpert": ""},
    "prediction.wrapped": {"Completer": "", "WrappedModel": ""},
    "sampling.chains": {"Chains": "n_chains n_sweeps order"},
    "table.column": {"Column": ""},
    "table.scaling": {"Layout": "n_labels steps ordered", "Scaling": ""},
    "table.schema": {"Schema": ""},
}
TUPLE_FIELDS = {
    name: fields.split()
    for classes in CLASSES.values()
    for name, fields in classes.items()
    if fields
}
_RECORD_NAMES = {("evidence.model", "Layout"): "FlatGraph"}  # Format 1 had two classes `Layout`.


def install() -> None:
    """Register the placeholders. Unpickling imports skmbm before it looks one up."""
    for path, classes in CLASSES.items():
        module = _import_or_create_module(f"skmbm.{path}")
        for name in classes:
            vars(module).setdefault(name, create_placeholder(path, name))


def create_placeholder(path: str, name: str) -> type:
    """Return a class without behaviour for `CLASSES[path][name]`."""
    fields = CLASSES[path][name]
    record_name = _RECORD_NAMES.get((path, name), name)
    placeholder = namedtuple(record_name, fields) if fields else type(record_name, (), {})  # type: ignore[misc]
    placeholder.__module__ = __name__
    return placeholder


def _import_or_create_module(name: str) -> ModuleType:
    """Import the module `name`, or register an empty one if it no longer exists."""
    if name not in sys.modules:
        parent = _import_or_create_module(name.rpartition(".")[0])
        if not hasattr(parent, "__path__") or find_spec(name) is None:
            sys.modules[name] = ModuleType(name)
    return import_module(name)
