"""The ways to run a head on the device."""
