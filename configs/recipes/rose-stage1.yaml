# ROSE's first stage: the generator alone.
version: 1
model: rose-7b
output: runs/rose-stage1
train: [generator]
epochs: 1
batch_size: 2048
learning_rate: 1.0e-4
schedule: cosine
warmup_ratio: 0.01
weight_decay: 0.0
gradient_checkpointing: true
deepspeed: zero2
