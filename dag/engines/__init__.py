"""The ways to run a part of a graph."""
