"""`@batched(distributed=True)`: batches across processes. See docs/internals/batches.md."""
