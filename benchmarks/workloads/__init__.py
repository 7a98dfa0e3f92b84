"""Benchmark workloads. Each workload runs in a separate process, and returns one `Sample`."""
