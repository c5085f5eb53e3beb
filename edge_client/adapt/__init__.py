"""Choosing the cut from what the device sees, call after call."""
