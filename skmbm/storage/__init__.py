"""Serialization of fitted estimators for pickle, joblib and skops."""

from skmbm.storage.state import FORMAT, RefitWarning, from_state, to_state, warn_of_refit

__all__ = ["FORMAT", "RefitWarning", "from_state", "to_state", "warn_of_refit"]
