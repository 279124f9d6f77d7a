"""The exceptions that Python has no name for already."""


class DeviceError(RuntimeError):
    """There is no usable GPU, or its driver failed."""

    __module__ = "wustite"


class MetadataError(ValueError):
    """A step's metadata, such as a page table, holds a bad value.

    Metadata on the host is checked at once. Metadata on a GPU is checked there, so the error comes from the first
    call after that work has finished, or from ``wustite.check``.

    Attributes:
        kind: The rule that was broken, such as ``"PageId"``.
        index: The request, token or row.
        value: The bad value.
    """

    __module__ = "wustite"

    def __init__(self, message: str, kind: str, index: int, value: int) -> None:
        super().__init__(message, kind, index, value)
        self.kind, self.index, self.value = kind, index, value

    def __str__(self) -> str:
        return str(self.args[0])
