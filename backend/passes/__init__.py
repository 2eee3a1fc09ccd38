"""Rewrites of the XNNPACK graph. `stages` puts them in order."""
