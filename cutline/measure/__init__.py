"""Measuring a split over a shaped link."""
