"""Choosing each call's plan from what the device has seen. Nothing here does I/O."""
