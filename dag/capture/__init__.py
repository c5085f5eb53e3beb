"""From a live model to a verified bundle."""
