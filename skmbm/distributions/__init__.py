"""The distribution of one column in each row of a table."""

from skmbm.distributions.labels import LabelDistribution
from skmbm.distributions.mixtures import (
    MAX_MERGED_COMPONENT_COUNT,
    GaussianMixtures,
    blend_mixtures,
    merge_close_components,
)
from skmbm.distributions.numeric import NumericDistribution, check_level
from skmbm.distributions.value_range import ValueRange

__all__ = [
    "MAX_MERGED_COMPONENT_COUNT",
    "GaussianMixtures",
    "LabelDistribution",
    "NumericDistribution",
    "ValueRange",
    "blend_mixtures",
    "check_level",
    "merge_close_components",
]
