"""An exception for each thing that a caller can do about it. Each message names the cause and the fix."""


class Error(Exception):
    """Any failure of wasmgrid's."""


class NotFound(Error):
    """A cache, column, node or job has no such name. Nothing changed."""


class AlreadyExists(Error):
    """The key or name is taken. Nothing changed."""


class Refused(Error):
    """The request is wrong, not allowed, or past a limit. Nothing changed."""


class JobFailed(Error):
    """The job or query failed, ran out of time or memory, or was cancelled. Nothing changed."""


class Unavailable(Error):
    """The cluster cannot serve this now. Try again later. Nothing changed."""


class OutcomeUnknown(Error):
    """The write may or may not have been applied. Read to find out, or repeat it if that is harmless."""


class Partial(Error):
    """A write to several partitions was applied to some only. Repeat it to finish."""


class Conflict(Error):
    """A transaction lost its locks. Run it again. Nothing changed."""
