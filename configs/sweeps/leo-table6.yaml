# Table 6 of the Leo paper, asked of driving. Each design goes through all three stages, since it
# decides the projectors' shapes. The comments give the paper's means over eight general benchmarks.
version: 1
before:
  - recipe: align-8b
    data: data/llava-595k/scenes.jsonl
  - recipe: sft-8b
    data: data/instructions/scenes.jsonl
recipe: lingoqa-8b-fast
data: data/lingoqa/train.jsonl
held_out: 0.02
benchmark: data/lingoqa/val.jsonl
metric: lingo_judge
seeds: [0]
output: runs/leo-table6
variants:
  leo: {}                                         # 67.5
  pre-adaptation: {model.fusion: pre}             # 64.9
  sequence appending: {model.merge: append}       # 66.5
  channel concatenation: {model.merge: channel}   # 66.1
  no tiling: {model.tiling: none}                 # 64.6
# The table's last row (67.3) changes the second stage's data, not the design. For that row, run again
# with before.1.data=FILE, "variants={leo: {}}" and another output.
