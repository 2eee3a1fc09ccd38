"""Quantizes an exported program."""
