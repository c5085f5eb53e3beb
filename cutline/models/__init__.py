"""Loads models, with their weights and their preprocessing, from the sources that `prepare` takes."""
