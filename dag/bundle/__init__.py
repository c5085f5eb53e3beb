"""The folder that `prepare` writes. docs/reference/formats.md specifies it."""
