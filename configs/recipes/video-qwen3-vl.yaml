# LoRA on Qwen3-VL-4B, which sees five frames as a video with its times, for one 24 GB card.
extends: lingoqa-qwen3-vl
output: runs/video-qwen3-vl
model.video: true
model.frame_times: true
