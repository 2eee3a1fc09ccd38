"""Rules that remove work on every CPU."""
