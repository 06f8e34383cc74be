# Our extension of Leo to Qwen3-VL: each of its tokens is followed by one of SAM-L's, at the same position.
extends: qwen3-vl-4b
encoders: [base, facebook/sam-vit-large]
