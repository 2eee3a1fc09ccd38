"""Rounds weights, and puts them into a graph."""
