"""Ops that call code which is not ours."""
