"""What the benchmarks share: workloads, baselines and clocks."""
