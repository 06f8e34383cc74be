# A laptop-sized fine-tune: LoRA on the language model, and both projectors.
version: 1
model: leo-small
output: runs/lingoqa-small
train: [bridge, language]
lora_rank: 16
lora_dropout: 0.0
batch_size: 6
learning_rate: 2.0e-4
# The projectors are thousands of inputs wide, so that LoRA's rate would wreck the pretrained one.
projector_learning_rate: 2.0e-5
micro_batch_tokens: 2048
logging_steps: 5
save_steps: 25
