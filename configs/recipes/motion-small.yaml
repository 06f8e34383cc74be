# A laptop-sized fine-tune for questions on how the car moves. It sees three frames, at 16 tokens each.
version: 1
model: single-small
model.base: HuggingFaceTB/SmolVLM-256M-Instruct
# DINOv2's patches can be matched from frame to frame. It stands in for the base's encoder, which costs far more.
model.encoders: [{source: facebook/dinov2-small, image_size: 224}]
model.motion: true
model.token_grid: 4
model.tiling: none
model.frames: 3
output: runs/motion-small
train: [bridge, language]
lora_rank: 16
lora_dropout: 0.0
epochs: 2
batch_size: 6
learning_rate: 5.0e-4
projector_learning_rate: 1.0e-4
max_grad_norm: 10
micro_batch_tokens: 2048
logging_steps: 5
save_steps: 30
