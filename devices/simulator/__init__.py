"""The worker's second shell: production code in a made-up world, which one seed replays."""
