"""The error for a checkpoint, which the engine raises too."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be read, or does not fit the model. The model is as it was."""
