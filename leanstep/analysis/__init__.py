"""Learns what a step does from dry runs, so that strategies can tell where they are exact."""
