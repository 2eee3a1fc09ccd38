"""Times a layer's lowerings on this CPU, and remembers the results."""
