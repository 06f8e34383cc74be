# Leo on a newer base than the paper's, for those who want the best score.
extends: leo-8b
base: OpenGVLab/InternVL3_5-8B-HF
