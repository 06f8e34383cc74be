"""Training beside its peers: bf16 LoRA beside PEFT, and GRPO beside TRL."""
