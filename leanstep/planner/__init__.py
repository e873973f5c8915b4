"""Predicts, measures, searches, verifies and explains."""
