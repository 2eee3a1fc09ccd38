"""Chooses among equivalent lowerings by timing them on this CPU."""
