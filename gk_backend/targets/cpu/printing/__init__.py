"""Prints a schedule as C++, and chooses nothing."""
