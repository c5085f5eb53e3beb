"""Measures how often each lossy codec and lower precision keeps the unsplit model's answer."""
