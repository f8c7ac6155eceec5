"""Classes and fields that were renamed after format 2."""

# Format 2 class name -> current class name.
CLASS_RENAMES: dict[str, str] = {}

# Format 2 class name -> {format 2 field name: current field name}. An estimator's attributes count
# as fields. An entry for a base class applies to its subclasses too.
FIELD_RENAMES: dict[str, dict[str, str]] = {}
