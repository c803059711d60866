"""Partitioning a LiteGraph into fused subgraphs."""
