"""From a call's arguments to its plans, and from the replies to its result."""
