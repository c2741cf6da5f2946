"""The errors that blame the caller."""


class UserError(ValueError):
    """A bad request, option or checkpoint. Its message names the cause, and is shown without a traceback.

    Any other exception is a fault in Headrace, and is reported as one.
    """


class PromptTooLongError(UserError):
    """A prompt that does not fit the context, alone or with the output that it asks for.

    Agents shorten their history when they see this error, and know it by its words: LangChain and Anthropic's
    clients by "prompt is too long", and most others by "this model's maximum context length is".
    """

    @classmethod
    def because(cls, cause: str, max_model_len: int) -> "PromptTooLongError":
        return cls(f"prompt is too long: this model's maximum context length is {max_model_len} tokens, and {cause}")


def describe_mismatch(error: Exception) -> str:
    """msgspec's message for a value that does not fit its type, with the field's path as a user would write it."""
    return str(error).replace("`$.", "`")
