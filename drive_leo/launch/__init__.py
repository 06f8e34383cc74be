"""Starting ranks with torchrun, Slurm jobs, and stopping on a signal."""
