"""The nodes and edges of a graph, their types, and one module for each family of ops."""
