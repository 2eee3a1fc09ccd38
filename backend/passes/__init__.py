"""Rewrites of the XNNPACK graph. `pipeline` puts them in order."""
