# The paper's run, packed: each clip is encoded once.
# A batch holds as many questions, from fewer clips.
extends: lingoqa-8b
output: runs/lingoqa-8b-fast
questions_per_sequence: null
