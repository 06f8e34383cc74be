# A laptop-sized fine-tune: LoRA on the language model, and both projectors.
version: 1
model: leo-small
# The last frame as one tile, which pays for a second epoch. For questions on motion, see motion-small.
model.frames: 1
model.max_tiles: 1
output: runs/lingoqa-small
train: [bridge, language]
lora_rank: 16
lora_dropout: 0.0
epochs: 2
batch_size: 6
# So short a run on lopsided answers would learn little but the commonest.
even_answers: true
learning_rate: 3.0e-4
# The projectors are thousands of inputs wide, so that LoRA's rate would wreck the pretrained one.
projector_learning_rate: 2.0e-5
# With six questions a batch, a limit of 1 would shrink just the steps that hold a rare answer.
max_grad_norm: 10
micro_batch_tokens: 2048
logging_steps: 5
save_steps: 25
