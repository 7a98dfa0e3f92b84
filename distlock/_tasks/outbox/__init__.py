"""The outbox: messages that are stored in a transaction and published after its commit."""
