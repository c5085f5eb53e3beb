"""Fails if any modules of the source import each other in a circle, even within a function or only for types."""

import graphlib
import sys

import grimp

graph = grimp.build_graph("cutline", "edge_client", "cloud_server", "dag", "shared", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit("These modules import each other: " + " -> ".join(reversed(error.args[1])))
