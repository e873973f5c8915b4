"""Plain data, errors, and what every other part builds on."""
