# Leo's second stage, on general instructions.
# To follow the first: model=runs/align-8b.
version: 1
model: leo-8b
output: runs/sft-8b
train: [projectors, language]
epochs: 1
batch_size: 128
learning_rate: 4.0e-5
schedule: cosine
warmup_ratio: 0.03
weight_decay: 0.01
adam_betas: [0.9, 0.999]
gradient_checkpointing: true
deepspeed: zero2
