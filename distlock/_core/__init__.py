"""The lock protocol in Redis. Nothing in this package imports Django."""
