"""Takes a request through the graph: which stages, which replicas, and what to do when one is lost."""
