"""From a photo or a video to predictions."""
