"""The one exception that input can cause."""


class Error(Exception):
    """A fault in a file, a flag, an array or the machine. `place` is `file:line:col`, if known."""

    def __init__(self, message: str, place: str | None = None):
        super().__init__(f"{place}: error: {message}" if place else message)
        self.message = message
        self.place = place
