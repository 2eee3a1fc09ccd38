"""From FX nodes to our graph: the checks, the delegate's boundary, and the emitter that runs the visitors."""
