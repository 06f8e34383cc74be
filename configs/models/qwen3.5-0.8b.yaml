# Qwen3.5-0.8B alone. Frames keep their shape, and a tile is worth 256 tokens.
version: 1
base: Qwen/Qwen3.5-0.8B
encoders: [base]
max_new_tokens: 128
