"""Finding the stages of a function that marks none."""
