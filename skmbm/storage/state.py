"""The stored state of an estimator: a format number and a record of all its attributes."""

from typing import Any

from skmbm._runtime.warning import warn_caller
from skmbm._version import __version__
from skmbm.storage import format1, format2
from skmbm.storage.fields import get_estimator_base
from skmbm.storage.packing import Packer, Unpacker
from skmbm.storage.records import TYPE_KEY
from skmbm.storage.third_party import set_missing_parameters

FORMAT = 3
_FORMAT_KEY = "skmbm_format"


class RefitWarning(UserWarning):
    """A stored model could not be converted, and was refitted while it was being loaded."""


def to_state(estimator: Any) -> dict[str, Any]:
    """Return the state of `estimator` in the current format."""
    record = Packer().pack_estimator(estimator)
    return {_FORMAT_KEY: FORMAT, "skmbm_version": __version__, "record": record}


def from_state(cls: type, state: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Return the attributes of the estimator of class `cls`, and whether it must be refitted.

    Raises
    ------
    ValueError
        If `state` has a newer format or an unknown or missing field, or if it needs a refit and
        does not contain all the rows that the model learned from.
    """
    stored_format = state.get(_FORMAT_KEY, 1)
    if stored_format > FORMAT:
        raise ValueError(
            f"This {cls.__name__} was stored by a newer release, skmbm "
            f"{state.get('skmbm_version')}, in format {stored_format}. This is skmbm "
            f"{__version__}, which reads formats up to {FORMAT}. Upgrade skmbm to load it."
        )
    if stored_format == 1:
        record = format1.upgrade(cls, state)
    else:
        record = {TYPE_KEY: get_estimator_base(cls).__name__} | state["record"]
    has_all_rows = False
    if stored_format <= 2:
        # Format 1 trained every model that is refitted on exactly the rows that it stored.
        has_all_rows = stored_format == 1 or format2.has_all_training_rows(record)
        record = format2.upgrade(record)
    unpacker = Unpacker()
    attributes = unpacker.unpack_estimator(cls, record)
    if unpacker.needs_refit and not has_all_rows:
        raise ValueError(
            f"This {cls.__name__} was stored by skmbm {state['skmbm_version']} and cannot be "
            f"converted for skmbm {__version__}. It stores only a sample of its training rows, so "
            f"a refit would lose accuracy. Load it with skmbm {state['skmbm_version']}, or fit it "
            "to the original table."
        )
    set_missing_parameters(attributes)
    return attributes, unpacker.needs_refit


def warn_of_refit(state: dict[str, Any]) -> None:
    """Emit one `RefitWarning` for the model that was loaded from `state`."""
    if _FORMAT_KEY not in state and format1.has_nested_model(state):
        return  # Loading its `model_` has emitted the warning.
    warn_caller(
        f"A Markov blanket model stored by skmbm {state.get('skmbm_version', '0.1.0')} cannot be "
        f"converted for skmbm {__version__}, and was refitted with its parameters and seed on all "
        "the rows that it had learned from. Its outputs differ from those of the stored model: "
        "validate them, and store the model again to avoid a refit on every load.",
        RefitWarning,
    )
