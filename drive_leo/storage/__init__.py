"""Writing files whole, and knowing them again."""
