"""What a graph is made of: nodes, edges, types and sizes."""
