"""The driver's side of a call, from its first message to its commit."""
