"""The order of the passes, and the loading of what they make."""
