"""Lowers a model, and holds the file against eager."""
