# Qwen-Drive, a trained driving model, asked as its publisher asks it: unlabelled frames of up to 921,600
# pixels, greedily, and with all of the context to answer in. Five frames are a LingoQA clip's.
version: 1
base: Qwen/Qwen-Drive-1.0-4B
encoders: [base]
frames: 5
max_tiles: 24
frame_labels: false
context: 32768
max_new_tokens: 128
reasoning_tokens: 32768
