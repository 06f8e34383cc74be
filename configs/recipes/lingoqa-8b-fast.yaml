# The paper's run with each clip encoded once. A batch holds as many questions, from fewer clips.
extends: lingoqa-8b
output: runs/lingoqa-8b-fast
questions_per_sequence: null
