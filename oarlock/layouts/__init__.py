"""Choosing a layout: estimating all of them from one trace, and simulating the most promising."""
