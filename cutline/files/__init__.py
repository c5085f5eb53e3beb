"""Reads users' inputs, labels and traces, and writes their outputs and pictures."""
