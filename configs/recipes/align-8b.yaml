# Leo's first stage: the projectors alone, on LLaVA-595K.
extends: sft-8b
output: runs/align-8b
train: [projectors]
learning_rate: 4.0e-4
