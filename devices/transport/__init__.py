"""Messages, and the channels that carry them between processes."""
