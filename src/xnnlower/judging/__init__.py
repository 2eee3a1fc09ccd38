"""Decides whether a file is right, by running it as an app does."""
