"""Rewriting a graph of the whole batch for micro-batches."""
