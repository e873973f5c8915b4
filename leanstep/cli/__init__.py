"""The commands, and loading their targets."""
