"""A model's nodes, cuts, sizes and nested values."""
