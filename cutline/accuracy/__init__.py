"""Measures the error and the agreement of a split model, and prunes a model."""
