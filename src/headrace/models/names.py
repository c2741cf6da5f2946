"""The text model's tensors, in a checkpoint that has other parts too."""

import re

_TEXT_PREFIX = re.compile(r"(model\.)?(language_model\.)+(model\.)?")
# Vision and audio models, and Qwen's prediction layer, which only drafts need.
_OTHER_PART = re.compile(r"(model\.)?(vision_tower|visual|audio_tower|multi_modal_projector|mm_projector|mtp)\.")


def text_model_name(name: str) -> str:
    """What a tensor would be called in a checkpoint of the text model alone."""
    prefix = _TEXT_PREFIX.match(name)
    if not prefix:
        return name
    rest = name[prefix.end() :]
    return rest if rest.startswith("lm_head.") else f"model.{rest}"


def is_outside_text_model(name: str) -> bool:
    return _OTHER_PART.match(name) is not None
