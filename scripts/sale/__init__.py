"""The load generator of `scripts/demo`. The `shop` package does not depend on this package."""
