"""What a step learns from: reference answers, or the rewards of its own."""
