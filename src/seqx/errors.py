"""Every failure that seqx reports on purpose."""


class SeqxError(Exception):
    """A failure whose message names the cause and, where there is one, the fix."""


class InputError(SeqxError):
    """A file, option or array that seqx cannot use."""


class ExportError(SeqxError):
    """A model that cannot be exported faithfully."""


class InternalError(ExportError):
    """A fault of seqx's own during an export. Its cause is the exception that was raised."""


class CheckError(SeqxError):
    """A result that disagrees with its original by more than is allowed."""
