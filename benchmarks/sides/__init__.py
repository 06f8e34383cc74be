"""Programs that each run one side of `benchmarks.engine`, in a process and an environment of their own.

Each is given its settings as JSON, reads a request a line, and prints a line of JSON for each.
"""
