"""What search costs, and how often it is right."""
