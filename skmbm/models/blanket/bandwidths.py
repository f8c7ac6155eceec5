"""The bandwidths of a fitted blanket model: scaling them, and reading them by column.

`bandwidth_scale` is applied to a finished fit, so that all scales can share one cached fit.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from skmbm.calibration.extrapolation import ExtrapolatedConditional
from skmbm.models.base import Expert, ExpertConditional
from skmbm.models.blanket.calibrated_model import CalibratedJointModel
from skmbm.models.blanket.mixture_of_experts import MixtureOfExperts
from skmbm.models.conditional import Conditional
from skmbm.models.neighbours.costs import compute_input_bandwidths, scale_bandwidths
from skmbm.models.neighbours.expert import NeighbourExpert
from skmbm.models.parzen.bandwidth import MAX_BANDWIDTH
from skmbm.models.parzen.conditional import ParzenConditional


def scale_joint_bandwidths(joint: CalibratedJointModel, scale: float) -> CalibratedJointModel:
    """Return `joint` with the bandwidths of its neighbours multiplied by `scale`."""
    if scale == 1 or not isinstance(joint.expert, MixtureOfExperts):
        return joint
    experts = tuple(
        scale_bandwidths(expert, scale) if isinstance(expert, NeighbourExpert) else expert
        for expert in joint.expert.experts
    )
    return replace(joint, expert=replace(joint.expert, experts=experts))


def get_parzen_conditional(conditional: Conditional) -> ParzenConditional | None:
    """Return the Parzen conditional that `conditional` is or extrapolates, if any."""
    if isinstance(conditional, ExtrapolatedConditional):
        conditional = conditional.local_conditional
    return conditional if isinstance(conditional, ParzenConditional) else None


def collect_input_bandwidths(joint: Expert, conditionals: Sequence[Conditional]) -> np.ndarray:
    """Return the (modelled column, input) bandwidths; NaN where no kernel reads that input."""
    n_columns = len(joint.layout.n_labels)
    bandwidths = np.full((n_columns, n_columns), np.nan)
    if isinstance(joint, CalibratedJointModel) and isinstance(joint.expert, MixtureOfExperts):
        for expert in joint.expert.experts:
            if isinstance(expert, NeighbourExpert):
                np.put_along_axis(bandwidths, expert.axes, compute_input_bandwidths(expert), 1)
    for conditional in conditionals:
        row = bandwidths[conditional.column]
        row[:] = np.nan
        if (parzen := get_parzen_conditional(conditional)) is not None:
            row[parzen.inputs] = parzen.kernels.bandwidths[:-1]
        elif isinstance(conditional, ExpertConditional):
            index = conditional.columns.searchsorted(conditional.column)
            row[conditional.columns] = collect_input_bandwidths(conditional.expert, ())[index]
    return bandwidths


def pool_bandwidths(
    bandwidths: np.ndarray, active_columns: np.ndarray, n_columns: int, scale: float
) -> np.ndarray:
    """Return one bandwidth per table column: that of the mean precision of `bandwidths`.

    `bandwidths` has shape (models, active columns). A column that no kernel reads gets the
    bandwidth of a pruned input.
    """
    counts = (~np.isnan(bandwidths)).sum(axis=0)
    precision_sums = np.nansum(bandwidths**-2.0, axis=0)
    is_read = precision_sums > 0
    result = np.full(n_columns, MAX_BANDWIDTH * scale)
    result[active_columns[is_read]] = np.sqrt(counts[is_read] / precision_sums[is_read])
    return result
