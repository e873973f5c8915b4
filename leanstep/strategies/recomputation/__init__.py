"""Drop what is saved for backward, and make it again."""
