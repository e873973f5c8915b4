"""The devices: what is present, and the cards that can be planned for."""
