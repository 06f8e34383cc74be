# Leo at laptop size: SmolVLM2-500M, with SAM-B at 512 px as its second encoder. 128 tokens a tile.
version: 1
base: HuggingFaceTB/SmolVLM2-500M-Video-Instruct
encoders:
  - source: base
  - source: facebook/sam-vit-base
    image_size: 512
