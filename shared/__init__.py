"""What both ends agree on: errors, messages, framing and tensor codecs."""
