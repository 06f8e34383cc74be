# LoRA on Qwen3-VL-4B, with all five frames, for one 24 GB card.
version: 1
model: qwen3-vl-4b
# Two tiles' worth a frame: about 512 tokens, which is 960 × 544 px at 16:9.
model.frames: 5
model.max_tiles: 10
output: runs/lingoqa-qwen3-vl
train: [language]
lora_rank: 16
epochs: 1
batch_size: 128
learning_rate: 2.0e-4
gradient_checkpointing: true
micro_batch_tokens: 8192
