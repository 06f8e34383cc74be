"""Model presets, training recipes, DeepSpeed settings and sweeps."""
