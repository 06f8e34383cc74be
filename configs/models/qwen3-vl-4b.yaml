# Qwen3-VL-4B alone. Frames keep their shape, and a tile is worth 256 tokens.
version: 1
base: Qwen/Qwen3-VL-4B-Instruct
encoders: [base]
max_new_tokens: 128
