"""Captures a live model as a graph of layers, and writes it as a verified bundle."""
