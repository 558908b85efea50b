"""The training loop, which saves and resumes."""
