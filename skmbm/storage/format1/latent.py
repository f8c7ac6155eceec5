"""Latent class models of format 1, in which every column was categorical."""

import numpy as np

from skmbm.storage.records import TYPE_KEY, Conversion, Record, drop_fields, make_dict_record


def _convert_latent_model(record: Record) -> Record:
    column_indices = record["_used"]
    n_labels = np.array([len(column["labels"]) for column in record["schema_"]["columns"]])
    column_roles = {
        TYPE_KEY: "ColumnRoles",
        "labels": column_indices,
        "n_labels": n_labels[column_indices],
        "measurements": column_indices[:0],
        **dict.fromkeys(["centres", "scales", "floors"], np.empty(0)),
        "ranges": None,
        "slips": (),
    }
    return drop_fields(record, "_used") | {
        "_roles": column_roles,
        "means_": make_dict_record(),
        "std_devs_": make_dict_record(),
        "categorical_features": "all",
    }


CONVERSIONS: dict[str, Conversion] = {"LatentClassModel": _convert_latent_model}
