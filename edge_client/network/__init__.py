"""The device's HTTP client for a Cutline server."""
