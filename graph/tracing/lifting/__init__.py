"""Letting plain arrays and functions meet traced values, where NumPy has no protocol for that."""
