# ROSE's second stage adds the encoder.
extends: rose-stage1
model: runs/rose-stage1
output: runs/rose-stage2
train: [generator, encoders]
learning_rate: 5.0e-5
