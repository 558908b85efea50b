"""Ops that decide what runs: branches and loops."""
