"""Reads and tidies the float graph."""
