# Three ways to merge two encoders' tokens, briefly trained, at laptop size. Give data and benchmark.
version: 1
recipe: lingoqa-small
settings:
  max_steps: 20
  model.frames: 1
  model.max_tiles: 1
  learning_rate: 3.0e-4
  max_grad_norm: 10
  model.max_new_tokens: 16
  model.feature_cache: runs/features
held_out: 0.15
metric: balanced_choice
seeds: [0]
output: runs/merges-small
grid:
  model.merge: [interleave, append, channel]
