"""What a graph costs and holds, as far as its types tell."""
