"""The package's exceptions."""


class Error(Exception):
    """Any failure of a job."""


class InputError(Error, ValueError):
    """A setting is wrong, or does not suit the data, the model or the run's folder; or training has diverged."""


class FileError(Error, OSError):
    """A model or some data is missing, damaged or not supported, or a file cannot be written."""


class OutOfMemoryError(Error):
    """The job does not fit the device's memory, or the host's."""


class DeviceError(Error):
    """There is no such GPU, or it has failed."""
