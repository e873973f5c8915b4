"""Weights that live on the host, and visit the device when they are needed."""
