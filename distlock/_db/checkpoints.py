"""Tracks whether a write in a transaction has since been committed or rolled back."""


class Checkpoint:
    """The outcome of a transaction's writes between two of its savepoints."""

    is_committed = is_rolled_back = False


class Checkpoints:
    """The checkpoints of one transaction."""

    def __init__(self) -> None:
        self._checkpoints: list[Checkpoint] = []
        self._current: Checkpoint | None = None
        #: Maps a savepoint's name to the number of earlier checkpoints.
        self._counts: dict[str, int] = {}

    def get_current(self) -> Checkpoint:
        if self._current is None:
            self._current = Checkpoint()
            self._checkpoints.append(self._current)
        return self._current

    def add_savepoint(self, name: str) -> None:
        if self._checkpoints:
            self._counts[name], self._current = len(self._checkpoints), None

    def roll_back(self, savepoint: str = "") -> None:
        """Mark the checkpoints since `savepoint`, by default all checkpoints, as rolled back."""
        count, self._current = self._counts.get(savepoint, 0), None
        while len(self._checkpoints) > count:
            self._checkpoints.pop().is_rolled_back = True

    def end(self, is_committed: bool) -> None:
        if not is_committed:
            self.roll_back()
        for checkpoint in self._checkpoints:
            checkpoint.is_committed = True
