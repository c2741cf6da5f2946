"""What a model's files say: its configuration, generation defaults and tokenizer."""

from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.model_config import read_model_config, with_overrides
from headrace.model_folder import ModelFolder, read_json
from headrace.sampling_params import NEUTRAL
from headrace.tokenizer import Tokenizer

_CONFIG = "config.json"
_MODELOPT_CONFIG = "hf_quant_config.json"
_GENERATION = "generation_config.json"
_SAMPLING_DEFAULTS = (*NEUTRAL, "max_new_tokens")


class Checkpoint:
    def __init__(self, options: EngineConfig) -> None:
        self.options = options
        self._files = ModelFolder(
            options.model, revision=options.revision, cache_dir=options.download_dir, main_file=_CONFIG
        )
        self.folder = self._files.path
        self.is_local = self._files.is_local
        self.raw_config = self._read_config()
        self.architecture, self.config = read_model_config(self.raw_config, options.model)
        self.generation = self._read_generation_config()

    def weight_files(self) -> dict[Path, set[str]]:
        return self._files.weight_files()

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self.options.skip_tokenizer_init:
            return None
        return Tokenizer(self.tokenizer_folder)

    @cached_property
    def tokenizer_folder(self) -> Path:
        options = self.options
        name = options.tokenizer or options.model
        if name == options.model and options.tokenizer_revision is None:
            return self.folder
        files = ModelFolder(
            name, revision=options.tokenizer_revision, cache_dir=options.download_dir, main_file="tokenizer_config.json"
        )
        return files.path

    @property
    def max_logprobs(self) -> int:
        limit = self.options.max_logprobs
        return self.config.vocab_size if limit == -1 else limit

    @property
    def max_output_tokens(self) -> int | None:
        """A server's limit for every request. The checkpoint's own `max_new_tokens` is only a default, as in vLLM."""
        overrides = self.options.override_generation_config or {}
        if self.options.generation_config != "auto" or "max_new_tokens" in overrides:
            return self.generation.get("max_new_tokens")
        return None

    @property
    def num_real_tokens(self) -> int:
        """Rows of the output layer past this one are padding that the tokenizer cannot decode."""
        if self.tokenizer is None:
            return self.config.vocab_size
        return min(self.config.vocab_size, self.tokenizer.max_token_id + 1)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Every token that the generation config, the model config or the tokenizer says ends a text."""
        configured = self.generation.get("eos_token_id")
        if configured is None:
            configured = self.config.eos_token_id
        ids = list(configured) if isinstance(configured, list) else [configured]
        if self.tokenizer:
            ids += [self.tokenizer.eos_token_id, *self.tokenizer.stop_token_ids]
        if not all(isinstance(token, int | None) for token in ids):
            raise UserError(f"eos_token_id of {self.options.model} must be a token id or a list of them")
        return frozenset(token for token in ids if token is not None and 0 <= token < self.config.vocab_size)

    @property
    def max_len(self) -> int:
        """The longest sequence that the options allow. A small cache may lower it."""
        return self.options.max_model_len or self.context_length

    @property
    def context_length(self) -> int:
        return self.config.context_length

    def _read_config(self) -> dict[str, Any]:
        """The text model's settings, with the user's overrides."""
        if _CONFIG not in self._files:
            self._explain_missing_config()
        raw = with_overrides(self._files.read_json(_CONFIG), self.options.hf_overrides or {})
        if quantization := self._find_quantization_config(raw):
            raw["quantization_config"] = quantization
        return raw

    def _explain_missing_config(self) -> None:
        """Refuse, by name, the kinds of folder that hold a model and no config.json."""
        lacks = f"{self.options.model} lacks config.json"
        if "adapter_config.json" in self._files:
            raise UserError(f"{lacks}: it holds an adapter, so merge that into its base model first")
        if "params.json" in self._files:
            raise UserError(f"{lacks}: params.json is not read, so use the model's files in transformers' format")

    def _find_quantization_config(self, raw: dict[str, Any]) -> Any:
        """Older versions of llm-compressor give it another key, and those of NVIDIA's ModelOpt a file of its own."""
        declared = raw.get("quantization_config") or raw.get("compression_config")
        if not declared and _MODELOPT_CONFIG in self._files:
            declared = self._files.read_json(_MODELOPT_CONFIG)
            if not isinstance(declared.get("quantization"), dict):
                raise UserError(f"{_MODELOPT_CONFIG} of {self.options.model} lacks the object quantization")
        return _with_modelopts_method(declared)

    def _read_generation_config(self) -> dict[str, Any]:
        source = self.options.generation_config
        generation = {}
        if source not in ("auto", "vllm"):
            folder = Path(source).expanduser()
            generation = read_json(folder / _GENERATION, owner=folder)
        elif _GENERATION in self._files:
            generation = self._files.read_json(_GENERATION)
        if source == "vllm":  # The tokens that end a text still come from the checkpoint.
            generation = {key: value for key, value in generation.items() if key not in _SAMPLING_DEFAULTS}
        overrides = self.options.override_generation_config or {}
        if unknown := sorted(overrides.keys() - {*_SAMPLING_DEFAULTS, "eos_token_id"}):
            raise UserError(
                f"override_generation_config cannot set {', '.join(unknown)}; "
                f"it takes {', '.join(_SAMPLING_DEFAULTS)} and eos_token_id"
            )
        return generation | overrides


def _with_modelopts_method(declared: Any) -> Any:
    """ModelOpt may leave out `quant_method`, and may nest its settings. Only it has a `quant_algo`."""
    match declared:
        case {"quantization": dict() as settings}:
            return settings | {"quant_method": "modelopt"}
        case {"quant_algo": _}:
            return {"quant_method": "modelopt"} | declared
    return declared
