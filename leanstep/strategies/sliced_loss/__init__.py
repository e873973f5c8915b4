"""A linear head followed by cross-entropy, without ever holding all the logits."""
