"""A GPU device: CuPy on streams, and values that pass from card to card."""
