"""The package's exceptions."""


class Error(Exception):
    """Any failure of a job."""


class InputError(Error, ValueError):
    """A setting or an example in memory is wrong, the settings do not suit the job, or training has diverged."""


class FileError(Error, OSError):
    """A file is missing, damaged or not supported, lacks what is asked of it, or cannot be written."""


class OutOfMemoryError(Error):
    """The job does not fit the device's memory, or the host's."""


class DeviceError(Error):
    """There is no such GPU, or it has failed."""
