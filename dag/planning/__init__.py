"""Where to cut: pure functions of a graph, costs and a link."""
