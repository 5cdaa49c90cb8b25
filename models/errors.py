"""The error for a user's mistake in choosing or describing a model."""

from yafsdp.errors import UsageError


class ModelError(UsageError):
    """The model cannot be found, read or built as it was described."""
