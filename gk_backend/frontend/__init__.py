"""From functional ATen graphs to LiteGraphs: the only code that knows ATen."""
