"""Schedules as data: the order in which each device takes the micro-batches' passes."""
