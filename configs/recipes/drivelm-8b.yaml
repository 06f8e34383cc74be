# The packed 8B run on DriveLM's six cameras.
extends: lingoqa-8b-fast
output: runs/drivelm-8b
# One moment, and one tile a camera: 3,072 tokens. Three a camera would overrun the context.
model.frames: 1
model.max_tiles: 6
# The answers that list a scene's objects are long.
model.max_new_tokens: 512
# A key frame has about 90 questions, so that whole ones would leave a batch with only two.
questions_per_sequence: 16
