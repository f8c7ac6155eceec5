"""The method, inputs and terms of each conditional that the pilot chain selected."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from skmbm.imputation.conditionals.base import ColumnSampler
from skmbm.imputation.conditionals.estimator import EstimatorSampler
from skmbm.imputation.conditionals.normal import NormalSampler
from skmbm.imputation.conditionals.shrinkage import needs_shrinkage
from skmbm.imputation.conditionals.tilted import TiltSampler
from skmbm.imputation.conditionals.transforms import FractionTransform, ResidualTransform
from skmbm.imputation.features.auxiliary import ContextFeatures
from skmbm.imputation.features.basis import FeatureKind
from skmbm.imputation.features.category_effects import RareCategoryEffects
from skmbm.imputation.features.contrasts import Contrasts
from skmbm.imputation.features.neighbour_residuals import NeighbourResiduals
from skmbm.imputation.grids import NumericGrid, Statistic
from skmbm.imputation.outcomes.design import TermFeatures
from skmbm.imputation.problem import ImputationProblem
from skmbm.imputation.sampler import ImputationSampler

_FEATURE_FORMATS = {
    FeatureKind.NORMAL: "score({})",
    FeatureKind.HYPERBOLA: "curve({})",
    FeatureKind.SINE: "curve({})",
    FeatureKind.ATOM_INDICATOR: "atom({})",
}
_PROVIDER_NAMES = {
    ContextFeatures: "group and time effects",
    Contrasts: "contrasts",
    NeighbourResiduals: "neighbour residuals",
    RareCategoryEffects: "rare label effects",
}


class ConditionalDescription(NamedTuple):
    """One way in which a column's missing values are imputed."""

    method: str
    inputs: str = ""
    terms: str = ""


def describe_columns(
    problem: ImputationProblem, samplers: Iterable[ImputationSampler], by_column: int | None
) -> dict[int, ConditionalDescription]:
    """Describe each column that `samplers` impute, in strata or the wide layout of `problem`.

    A column's conditionals are joined by semicolons, each after its visit and stratum.
    """
    parts: dict[int, dict[tuple[str, ConditionalDescription], None]] = {}
    for sampler in samplers:
        columns = sampler.problem.columns
        strata = []
        if by_column is not None:
            column = problem.columns[by_column]
            value = column.decode(sampler.problem.matrix[:1, columns.index(column)]).tolist()[0]
            strata.append(f"{column.name}={value}")
        for k, description in _describe_updates(sampler):
            j = k if sampler.problem.source_columns is None else sampler.problem.source_columns[k]
            visits = [str(columns[k].name)] * (columns[k].name != problem.columns[j].name)
            context = ", ".join(visits + strata)
            parts.setdefault(int(j), {})[f"[{context}] " * bool(context), description] = None
    return {
        j: ConditionalDescription(
            *(
                "; ".join(dict.fromkeys(prefix + d[i] for prefix, d in descriptions if d[i]))
                for i in range(len(ConditionalDescription._fields))
            )
        )
        for j, descriptions in parts.items()
    }


def _describe_updates(sampler: ImputationSampler) -> Iterator[tuple[int, ConditionalDescription]]:
    """Yield each column that an update draws or solves, with its description."""
    names = sampler.problem.column_names
    n_columns = len(sampler.problem.columns)
    for update, conditional in zip(sampler.updates, sampler.samplers, strict=True):
        column = update.plan.column
        description = _describe_conditional(sampler, conditional)
        if column < n_columns:
            yield column, description
        for j, rule in update.plan.dependent_columns:
            inputs = ", ".join(names[k] for k in rule.columns if k != j)
            solved = ConditionalDescription("solved from a rule", inputs)
            if j < n_columns:  # The members of a one-hot group have the group's conditional.
                yield j, solved if column < n_columns else description


def _describe_conditional(
    sampler: ImputationSampler, conditional: ColumnSampler
) -> ConditionalDescription:
    names = sampler.problem.column_names
    basis = sampler.incomplete_state.basis
    feature_names = _name_features(sampler, conditional.spec.column)
    input_columns = set(basis.column_of_feature[conditional.spec.input_mask].tolist())
    terms = []
    if isinstance(conditional, EstimatorSampler):
        family = conditional.column_config.family
        method = "Parzen window" if family == "parzen" else type(family).__name__
    elif isinstance(conditional, NormalSampler):
        method = "skewed normal regression" if conditional.has_skew else "normal regression"
        terms = [feature_names[k] for k in conditional.feature_indices]
        n_rows = conditional.spec.weights.sum()
        if conditional.is_shrinkable.any() and needs_shrinkage(len(terms), n_rows):
            method += " with shrinkage"
    else:
        assert isinstance(conditional, TiltSampler)
        method = _name_tilt(conditional)
        tilt = conditional.tilt
        for first, second, statistic in tilt.terms.tolist():
            factors = [feature_names[k] for k in tilt.used_features[[first, second]] if k]
            is_scale = isinstance(tilt.grid, NumericGrid) and statistic == Statistic.SQUARED_SCORE
            if factors:
                terms.append(("scale({})" if is_scale else "{}").format(":".join(factors)))
    terms_text = ", ".join(dict.fromkeys(terms))
    for child in conditional.children:
        input_columns |= child.input_columns | child.model.response_columns
        origin = "declared" if child.model.is_declared else "detected"
        method += f", times the likelihood of a {origin} {child.model.family} model"
        terms_text += f"{', ' * bool(terms_text)}likelihood({child.model.format_formula(names)})"
    inputs = [names[j] for j in sorted(input_columns - {conditional.spec.column})]
    return ConditionalDescription(method, ", ".join(inputs), terms_text)


def _name_tilt(sampler: TiltSampler) -> str:
    grid = sampler.tilt.grid
    if isinstance(sampler.transform, ResidualTransform):
        scale = "log-linear" if sampler.transform.is_logarithmic else "linear"
        return f"exponential tilt of {scale} residuals"
    if isinstance(sampler.transform, FractionTransform):
        return "exponential tilt of the fraction of a sum"
    if len(grid.masses) == 2:
        return "logistic regression"
    return "exponential tilt" if isinstance(grid, NumericGrid) else "multinomial logit"


def _name_features(sampler: ImputationSampler, column: int) -> Sequence[str]:
    """Return a name for each feature that the conditional of `column` can read."""
    names = sampler.problem.column_names
    basis = sampler.incomplete_state.basis
    feature_names = [
        _FEATURE_FORMATS.get(kind, "{}").format(names[j])
        for j, kind in zip(basis.column_of_feature, basis.kinds.tolist(), strict=True)
    ]
    auxiliary = sampler.auxiliary_features
    auxiliary_names = []
    for provider, size in zip(
        auxiliary.providers[column], auxiliary.block_sizes[column], strict=True
    ):
        if isinstance(provider, TermFeatures):
            for term, mask in zip(provider.design.terms, provider.design.keep_masks, strict=True):
                auxiliary_names += [term.format_name(names)] * np.count_nonzero(mask)
        else:
            auxiliary_names += [_PROVIDER_NAMES[type(provider)]] * size
    feature_names[basis.auxiliary_slices[column]] = auxiliary_names
    return feature_names
