"""Observes a step's memory. Knows no strategy."""
