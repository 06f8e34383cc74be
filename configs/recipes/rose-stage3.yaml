# ROSE's third stage trains everything.
extends: rose-stage1
model: runs/rose-stage2
output: runs/rose-stage3
train: [generator, encoders, language]
batch_size: 256
learning_rate: 2.0e-5
deepspeed: zero3
