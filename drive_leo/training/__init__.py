"""Fine-tuning: recipes, the step plan, the Trainer and launching."""
