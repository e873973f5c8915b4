"""Watch an unmodified training script, and rebuild its step as a workload."""
