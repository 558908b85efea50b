"""The primitives from which NumPy's functions are composed."""
