# Three ways to merge two encoders' tokens, briefly trained, at laptop size. Give data and benchmark.
version: 1
recipe: lingoqa-small
settings:
  max_steps: 20
  even_answers: false
  model.max_new_tokens: 16
  model.feature_cache: runs/features
held_out: 0.15
metric: balanced_choice
seeds: [0]
output: runs/merges-small
grid:
  model.merge: [interleave, append, channel]
