"""The model as a graph: capture, bundles, cuts, engines, profiler and planner."""
