"""This package turns calls into launches: it has the operator registry, plans and array staging."""
