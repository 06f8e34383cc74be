# Reinforcement learning with LoRA on Qwen3-VL-4B, for one 24 GB card. Give it rewards=.
# To follow a fine-tune: model=YOUR_RUN. No model.KEY is set here, so that a run keeps the prompt that it learnt.
version: 1
method: grpo
model: qwen3-vl-4b-video
output: runs/grpo-qwen3-vl
train: [language]
lora_rank: 16
batch_size: 32
learning_rate: 1.0e-5
gradient_checkpointing: true
micro_batch_tokens: 4096
save_steps: 50
