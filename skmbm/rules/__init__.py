"""Detected and declared constraints between the cells of a row, on encoded matrices."""

from skmbm.rules.constraint_set import ConstraintSet
from skmbm.rules.declared import ApplicabilityRule, CensoringRule, DerivedRule
from skmbm.rules.detected import BracketRule, FunctionalDependency, OneHotRule, OrderRule, Rule
from skmbm.rules.identities import (
    FlagProduct,
    Identity,
    LinearIdentity,
    LogIdentity,
    ObservedTotal,
    ProductIdentity,
)

__all__ = [
    "ApplicabilityRule",
    "BracketRule",
    "CensoringRule",
    "ConstraintSet",
    "DerivedRule",
    "FlagProduct",
    "FunctionalDependency",
    "Identity",
    "LinearIdentity",
    "LogIdentity",
    "ObservedTotal",
    "OneHotRule",
    "OrderRule",
    "ProductIdentity",
    "Rule",
]
