"""`LockableMixin`, and the blocks that lock and read its rows."""
