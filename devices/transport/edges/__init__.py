"""The two kinds of edge between processes: shared memory, and TCP."""
