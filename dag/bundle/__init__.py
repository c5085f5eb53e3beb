"""The folder that `prepare` writes. docs/formats.md specifies it."""
