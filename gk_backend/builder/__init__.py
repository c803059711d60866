"""The public GraphBuilder: hand-built graphs, from their ops as written to a compiled function."""
