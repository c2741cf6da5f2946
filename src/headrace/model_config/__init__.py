"""A checkpoint's config.json, checked and with its family's defaults filled in.

The names are transformers', which is not imported: that alone takes seconds.
"""

from headrace.model_config.architectures import ARCHITECTURES
from headrace.model_config.keys import with_overrides
from headrace.model_config.reader import read_model_config
from headrace.model_config.settings import ModelConfig, RopeConfig

__all__ = ["ARCHITECTURES", "ModelConfig", "RopeConfig", "read_model_config", "with_overrides"]
