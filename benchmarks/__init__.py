"""Oarlock beside its peers and floors, measured in one run: `python -m benchmarks --help`."""
