"""Costs and profiles as CSV."""
