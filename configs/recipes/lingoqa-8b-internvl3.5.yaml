# The packed run on InternVL3.5, a newer base than the paper's.
extends: lingoqa-8b-fast
model: leo-8b-internvl3.5
output: runs/lingoqa-8b-internvl3.5
