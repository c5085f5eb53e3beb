"""Reads photos, videos and cameras, and turns their pictures into predictions."""
