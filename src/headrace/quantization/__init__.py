"""Quantized weights. Each format is converted at load to `ops.Quantized`, which is all that kernels know."""

from headrace.quantization.config import choose_format
from headrace.quantization.formats import Unpacked, WeightFormat, WeightSource

__all__ = ["Unpacked", "WeightFormat", "WeightSource", "choose_format"]
