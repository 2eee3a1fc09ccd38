"""Which nodes are claimed, how they group into delegates, and why the others were refused."""
