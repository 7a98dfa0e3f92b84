"""Private servers and child processes for the tests, the demo and the benchmarks."""
