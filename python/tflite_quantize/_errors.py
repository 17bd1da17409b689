"""What a job raises, and how it warns."""


class Error(Exception):
    """A job failed. The message names the cause."""


class InvalidError(Error, ValueError):
    """A model, a sample or an option is wrong."""


class UnsupportedError(Error):
    """The input is valid, but asks for something that this library or the target cannot do."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class BudgetError(Error):
    """No model was found that meets a budget. The message gives the best figure reached."""


class QuantizationWarning(UserWarning):
    """A model was made, but something casts doubt on it."""
