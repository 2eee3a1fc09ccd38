"""Our graph: its nodes, their sizes and weights, and how to evaluate and print them."""
