"""The library's vocabulary: dtypes, tensor specs, scalar functions, and the base classes.

Nothing here knows a device or an operator.
"""
