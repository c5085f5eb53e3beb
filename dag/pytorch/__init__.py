"""Helpers for inspecting and running torch's models and tensors."""
