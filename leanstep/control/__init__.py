"""Runs batches within the limits: plans by batch shape, and the one retry loop."""
