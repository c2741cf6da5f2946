"""The one error that blames the caller."""


class UserError(ValueError):
    """A bad request, option or checkpoint. Its message names the cause, and is shown without a traceback.

    Any other exception is a fault in Headrace, and is reported as one.
    """
