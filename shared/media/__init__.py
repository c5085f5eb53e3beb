"""Photos and videos, from their bytes to a model's input. Both ends use this, so they see the same pixels."""
