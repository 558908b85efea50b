"""The backward pass, and what it keeps from the forward pass."""
