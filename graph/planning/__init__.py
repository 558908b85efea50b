"""Ordering a call's segments, and adding its sends and waits."""
