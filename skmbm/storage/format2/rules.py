"""Conversions of rules. Each new field gets the value under which a rule acts as in format 2."""

from skmbm.storage.records import Record


def convert_constraint_set(record: Record) -> Record:
    """Keep the projection by column scales, and leave queries and scores unrestricted."""
    return record | {"uses_distributions": False}


def convert_linear_identity(record: Record) -> Record:
    """Treat every solution as exact."""
    return record | {"max_solution_errors": None}


def convert_product_identity(record: Record) -> Record:
    """Treat every solution as exact and unique."""
    return record | {"max_solution_errors": None, "signed_terms": ()}


def convert_order_rule(record: Record) -> Record:
    """Give the bound no point mass."""
    return record | {"has_ties": False}


def convert_functional_dependency(record: Record) -> Record:
    """Impute the target of an unobserved key in each row separately."""
    return record | {"is_total": False, "shared_values": None}
