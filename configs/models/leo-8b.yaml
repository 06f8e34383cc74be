# The paper's Leo: InternViT-300M and SAM-L before a 7B language model. 512 tokens a tile.
version: 1
base: OpenGVLab/InternVL2_5-8B-MPO-hf
encoders:
  - source: base
  - source: facebook/sam-vit-large
tiling: dynamic
merge: interleave
fusion: post
frames: 2
max_tiles: 6
context: 8192
max_new_tokens: 128
