"""Where models, their weights and their preprocessing come from."""
