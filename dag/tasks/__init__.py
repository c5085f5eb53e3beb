"""What a model's outputs mean for each task, and how far two of them agree."""
