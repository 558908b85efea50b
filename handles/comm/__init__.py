"""Ops that move values between devices, scopes and buffers."""
