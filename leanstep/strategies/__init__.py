"""One file per way of saving memory."""
