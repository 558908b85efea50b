"""Sequences of different lengths, and the ops on their offsets."""
