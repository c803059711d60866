"""Options, errors, target descriptions and the decision log."""
