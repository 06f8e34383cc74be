# The baseline for lingoqa-8b: its base alone, without SAM.
extends: lingoqa-8b
model: single-8b
output: runs/single-8b
