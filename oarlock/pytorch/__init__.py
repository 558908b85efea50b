"""PyTorch modules as NumPy functions. Only `exporting.py` and what it imports need PyTorch."""
