"""Writing each device's segments as Python."""
