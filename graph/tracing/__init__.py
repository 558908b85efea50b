"""Running a function on stand-ins, to record its graph."""
