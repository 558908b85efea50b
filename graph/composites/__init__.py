"""Composites: patterns of plain NumPy that are recognised, and computed in a better way."""
