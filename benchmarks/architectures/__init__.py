"""Models that predictions are compared on, besides the reference workloads."""
