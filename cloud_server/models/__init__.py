"""The bundles that a server runs: one interface, and a class for each kind of model."""
