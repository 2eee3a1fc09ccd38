"""Reads the FX graph: each call's arguments by name, and which nodes are constant."""
