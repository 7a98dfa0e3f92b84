"""Projects that combine distlock with a third-party library. Each runs in a subprocess."""
