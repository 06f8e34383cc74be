# The baseline for leo-small: the same model without SAM. 64 tokens a tile.
extends: leo-small
encoders: [base]
