"""Measuring how much of a model's inputs each value gives away, which `keep_input` goes by."""
