"""What a function reads from outside while it is traced, and what it must not do there."""
