# The baseline for leo-8b: its base model alone. 256 tokens a tile.
extends: leo-8b
encoders: [base]
