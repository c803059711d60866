"""Rewrites of matrix products that do less arithmetic, on the graph that Dynamo gives."""
