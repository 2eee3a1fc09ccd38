"""The equivalent lowerings of a heavy layer, and the choice among them."""
