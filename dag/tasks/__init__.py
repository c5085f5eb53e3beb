"""Reads a model's outputs for each task, and measures how far two of them agree."""
