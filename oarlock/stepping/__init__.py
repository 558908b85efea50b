"""What a Trainer adds to a program: losses, gradient sums and updates."""
