# Qwen3-VL-4B, which sees five frames as a video with its times.
extends: qwen3-vl-4b
frames: 5
max_tiles: 10
video: true
frame_times: true
