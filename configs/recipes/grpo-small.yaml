# Laptop-sized reinforcement learning with LoRA. Give it rewards=, and model=YOUR_RUN.
version: 1
method: grpo
model: single-small
output: runs/grpo-small
train: [language]
lora_rank: 16
epochs: 2
batch_size: 6
# LoRA needs far more than the default, which is for whole weights.
learning_rate: 1.0e-4
micro_batch_tokens: 1024
logging_steps: 5
save_steps: 25
