"""What a Pipeline, a Trainer or a graph keeps on the devices."""
