"""Checkpoints. docs/checkpoint-format.md describes their format."""
