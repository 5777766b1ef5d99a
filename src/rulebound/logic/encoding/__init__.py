"""From features to bits: thresholds, and the encoder that applies them."""
