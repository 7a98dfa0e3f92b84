"""Benchmarks of distlock and its peer libraries, described in docs/internals/benchmarks.md."""
