"""Giving each op a device and a segment."""
