# The packed run on a newer base, for the best score rather than the paper's.
extends: lingoqa-8b-fast
model: leo-8b-internvl3.5
output: runs/lingoqa-8b-internvl3.5
