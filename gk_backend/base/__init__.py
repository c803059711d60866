"""Options, errors, machines and their cost model, and the decision log."""
