"""One exception for each way in which the library fails."""


class Error(Exception):
    """The base of isobit's exceptions."""


class InvalidError(Error, ValueError):
    """An argument or a file's content is wrong, or an object is closed or in use."""


class UnsupportedError(Error, NotImplementedError):
    """Valid, but not implemented."""


class FileError(Error, OSError):
    """A file or the network failed."""


class NoMemoryError(Error, MemoryError):
    """The work does not fit in memory."""


class DeviceError(Error, RuntimeError):
    """An accelerator is missing or failed."""


class MismatchError(Error):
    """Bits differ where they must be equal."""


class DivergedError(Error, ArithmeticError):
    """A loss or a gradient is not finite."""


class Stopped(Error):
    """Raise it in a callback to end a generation or a training run early, and keep its result."""
