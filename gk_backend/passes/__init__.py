"""Rewrites from LiteGraph to LiteGraph that run before fusion."""
