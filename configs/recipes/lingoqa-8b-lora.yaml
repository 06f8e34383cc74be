# The packed run with LoRA, planned for one 24 GB card.
extends: lingoqa-8b-fast
output: runs/lingoqa-8b-lora
lora_rank: 16
learning_rate: 2.0e-4
projector_learning_rate: 4.0e-5
deepspeed: null
micro_batch_tokens: 4096
