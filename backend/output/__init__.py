"""From a finished graph to the wire format: packed weights and numbered values."""
