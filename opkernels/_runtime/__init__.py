"""The path from a call to a launch: the registry of operators, plans, and the caller's arrays."""
