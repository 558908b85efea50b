"""The compiler: a function goes in, and a plan for each device comes out."""
