"""Tensor parallelism: the partition rules, applied along the devices of each stage."""
