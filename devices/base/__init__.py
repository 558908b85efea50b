"""Values, places and errors, which every layer uses."""
