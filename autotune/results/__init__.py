"""What a run has come to, and what its owner should know about it."""
