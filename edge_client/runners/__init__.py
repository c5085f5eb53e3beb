"""The ways to run a model up to its cut on the device."""
