"""Bayesian networks of format 1."""

import numpy as np

from skmbm.storage.format1.densities import make_real_space
from skmbm.storage.records import TYPE_KEY, Conversion, Record


def _convert_parzen_model(record: Record) -> Record:
    scaling = record["scaling"]
    network = record["network"]
    units = {TYPE_KEY: "Units", "scaling": scaling, "active": np.arange(len(scaling["centres"]))}
    node = {TYPE_KEY: "ParzenNode", "ends": np.array([-np.inf, np.inf])}
    nodes = tuple(node | {"conditional": conditional} for conditional in network["conditionals"])
    return {
        TYPE_KEY: "ParzenNetworkModel",
        "nodes": network | {"conditionals": nodes},
        "space": make_real_space(units),
        "ranked": (),
    }


def _convert_table_network(record: Record) -> Record:
    families = record["families"] | {TYPE_KEY: "FlatFamilies"}
    families["order"] = np.array(families.pop("children_first")[::-1])
    return record | {"elimination_order": families.pop("elimination"), "families": families}


CONVERSIONS: dict[str, Conversion] = {
    "BayesianNetwork": lambda record: record | {"support": "real", "_imported": False},
    "Nodes": lambda record: record | {"ranked": ()},
    "TableNetwork": _convert_table_network,
    "DiscreteModel": lambda record: record | {TYPE_KEY: "TableNetworkModel"},
    "Network": lambda record: record | {TYPE_KEY: "NodeNetwork"},
    "ParzenModel": _convert_parzen_model,
}
