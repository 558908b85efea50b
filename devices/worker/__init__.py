"""A device's scopes, and the loop that follows its plans."""
