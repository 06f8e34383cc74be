"""What is particular to each public benchmark."""
