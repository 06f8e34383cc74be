"""What a run will do and need, worked out before any weights load."""
