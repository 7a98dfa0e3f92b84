"""The state of this process's holds, and the thread or task that owns each hold."""
