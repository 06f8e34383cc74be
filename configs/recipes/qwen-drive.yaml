# LoRA on Qwen-Drive, with its publisher's own prompt and frame sizes, for one GPU.
version: 1
model: qwen-drive-4b
output: runs/qwen-drive
train: [language]
lora_rank: 16
epochs: 1
batch_size: 128
learning_rate: 1.0e-4
gradient_checkpointing: true
micro_batch_tokens: 8192
