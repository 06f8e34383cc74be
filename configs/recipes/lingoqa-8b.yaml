# The paper's LingoQA run.
# It has the second stage's settings, and a plain shuffle of questions.
# To follow that stage: model=runs/sft-8b.
extends: sft-8b
output: runs/lingoqa-8b
questions_per_sequence: 1
