# Reinforcement learning with LoRA on Qwen3-VL-4B, for one 24 GB card. Give it rewards=.
# To follow a fine-tune: model=runs/video-qwen3-vl.
extends: video-qwen3-vl
method: grpo
output: runs/grpo-qwen3-vl
batch_size: 32
learning_rate: 1.0e-5
micro_batch_tokens: 4096
save_steps: 50
