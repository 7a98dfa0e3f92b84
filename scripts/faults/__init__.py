"""The fault injection experiments of `scripts/chaos`."""
