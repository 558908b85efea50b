"""Where plans run: values, scopes, channels, the worker, and its two shells."""
