"""Measuring what lossy codecs cost in agreement, on the user's own inputs."""
