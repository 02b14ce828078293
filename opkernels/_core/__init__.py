"""This package defines the basic types: dtypes, tensor specs, scalar functions and base classes.

Nothing here depends on a particular device or operator.
"""
