"""The files that users bring and take away: inputs, labels and outputs."""
