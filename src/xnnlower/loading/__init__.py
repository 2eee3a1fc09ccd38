"""Opens the user's models and .pte files."""
