"""What can end a run that was set up correctly."""

from yafsdp.errors import JobError


class TrainingError(JobError):
    """Training cannot go on. The message gives the cause, and the checkpoints are whole."""


class DivergenceError(TrainingError):
    """The weights or their gradients are no longer finite."""


class RewardError(TrainingError):
    """A reward raised, or gave no finite number."""


class ObjectiveError(TrainingError):
    """A method of a user's objective returned what the loop cannot use."""
