# Qwen2.5-VL-7B alone. Frames keep their shape, and a tile is worth 256 tokens.
version: 1
base: Qwen/Qwen2.5-VL-7B-Instruct
encoders: [base]
max_new_tokens: 128
