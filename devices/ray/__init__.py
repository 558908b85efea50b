"""The actors that hold the workers, and the quiet start of Ray."""
