# ROSE at laptop size, on SmolVLM2-500M's language model and encoder. It is blind until trained.
version: 1
architecture: rose
base: HuggingFaceTB/SmolVLM2-500M-Video-Instruct
encoders: [base]
tiling: none
rose: {every: 4, blocks: 64, width: 256}
