# ROSE at its published size. It is blind until trained.
version: 1
architecture: rose
base: Qwen/Qwen2.5-7B-Instruct
encoders: [google/siglip2-so400m-patch14-384]
tiling: none
rose: {every: 4, blocks: 64, width: 1024, heads: 16}
max_new_tokens: 128
