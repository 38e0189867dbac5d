"""`generate` as a replayed graph, and continuous batching."""
