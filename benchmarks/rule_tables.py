"""Random tables without any rule, and tables with one planted rule."""

import numpy as np
import pandas as pd

from tests.masking import mask_cells


def _sample_correlated_normals(rng, n_rows, n_columns, correlation):
    """Return standard normal columns with `correlation` among those that load on one factor."""
    n_factors = 1 + n_columns // 10
    shared = rng.normal(size=(n_rows, n_factors))[:, rng.integers(n_factors, size=n_columns)]
    noise = rng.normal(size=(n_rows, n_columns))
    signs = rng.choice([1, 1, -1], n_columns)
    return signs * (np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * noise)


def _make_measurements(rng, z):
    scales = 10 ** rng.uniform(0, 2, z.shape[1])
    return (scales * (z + rng.uniform(0, 6, z.shape[1]))).round(1)


def _make_labels(rng, z):
    thresholds = [np.sort(rng.normal(size=rng.integers(1, 6))) for _ in z.T]
    return np.array(list("abcdef"))[
        np.array(list(map(np.searchsorted, thresholds, z.T, strict=True))).T
    ]


def _make_mixed_columns(rng, z):
    parts = np.array_split(z, min(len(NULL_KINDS) - 1, z.shape[1]), axis=1)
    generators = rng.permutation(
        [generate for generate in NULL_KINDS.values() if generate is not _make_mixed_columns]
    )
    frames = [
        pd.DataFrame(generate(rng, part)) for generate, part in zip(generators, parts, strict=False)
    ]
    return pd.concat(frames, axis=1, ignore_index=True)


NULL_KINDS = {
    "measurements": _make_measurements,
    "costs": lambda rng, z: np.exp(z + rng.uniform(2, 6, z.shape[1])).round(2),
    "counts": lambda rng, z: rng.poisson(np.exp(0.5 * z + rng.uniform(-2, 3, z.shape[1]))),
    "mostly zero": lambda rng, z: np.maximum(z - rng.uniform(0, 2, z.shape[1]), 0).round(2),
    "scores of 1 to 5": lambda rng, z: np.clip(np.rint(z + rng.uniform(2, 4, z.shape[1])), 1, 5),
    "flags": lambda rng, z: (z > rng.uniform(-1, 2, z.shape[1])).astype(int),
    "labels": _make_labels,
    "mixed": _make_mixed_columns,
}


def make_null_table(kind, n_rows, n_columns, correlation, rng):
    """Return a table in which every combination of values is possible; half have 20% missing."""
    frame = pd.DataFrame(
        NULL_KINDS[kind](rng, _sample_correlated_normals(rng, n_rows, n_columns, correlation))
    )
    return mask_cells(frame, rng.choice([0, 0.2]), rng)


def _make_sum(rng, z):
    parts = {f"part{j}": np.exp(3 + 0.7 * z[:, j] + rng.normal()).round(2) for j in range(4)}
    return parts | {"total": sum(parts.values())}


def _make_percentages(rng, z):
    weights = np.exp(0.6 * z[:, :3])
    return dict(zip("abc", (100 * weights / weights.sum(1, keepdims=True)).round(1).T, strict=True))


def _make_body_mass_index(rng, z):
    height = (170 + 9 * z[:, 0]).round()
    weight = (75 * np.exp(0.2 * z[:, 1])).round(1)
    return {"height": height, "weight": weight, "bmi": (1e4 * weight / height**2).round(1)}


def _make_one_hot_group(rng, z):
    return {f"is_{j}": (z[:, :4].argmax(axis=1) == j).astype(float) for j in range(4)}


def _make_inequality(rng, z):
    total = np.exp(4 + z[:, 0]).round(2)
    return {"part": (total * rng.random(len(z))).round(2), "whole": total}


def _make_functional_dependency(rng, z):
    town = rng.integers(len(z) // 8 + 4, size=len(z))
    return {"town": np.char.add("t", town.astype(str)), "region": np.array(list("nesw"))[town % 4]}


def _make_structural_zeros(rng, z):
    is_employed = z[:, 0] > -0.2
    return {
        "job": np.where(is_employed, "yes", "no"),
        "hours": is_employed * (35 + 8 * z[:, 1]).round(),
    }


PLANTED = {
    "sum": _make_sum,
    "rounded percentages": _make_percentages,
    "body mass index": _make_body_mass_index,
    "one-hot group": _make_one_hot_group,
    "part of a whole": _make_inequality,
    "town and region": _make_functional_dependency,
    "forced zero": _make_structural_zeros,
}


def make_planted_table(kind, n_rows, n_other_columns, rng, missing_rate=0.0, n_outliers=0):
    """Return a table with one rule among correlated columns, and the names in that rule."""
    z = _sample_correlated_normals(rng, n_rows, 4 + n_other_columns, 0.4)
    planted = pd.DataFrame(PLANTED[kind](rng, z))
    for row in rng.choice(n_rows, n_outliers, replace=False):
        name = rng.choice(planted.columns)
        if planted[name].nunique() > 4 and planted[name].dtype.kind == "f":
            planted.loc[row, name] *= rng.choice([0.1, 10, 100])  # a misplaced decimal point
        else:
            planted.loc[row, name] = rng.choice(planted[name].unique())
    other_columns = pd.DataFrame(_make_measurements(rng, z[:, 4:])).add_prefix("x")
    frame = pd.concat([other_columns, planted], axis=1)
    return mask_cells(frame, missing_rate, rng), set(planted)
