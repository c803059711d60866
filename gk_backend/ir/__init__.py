"""LiteGraph: tensor SSA, with its op table, builder, verifier and interpreter."""
