"""Splits a model that cannot be captured at the boundaries of its modules."""
