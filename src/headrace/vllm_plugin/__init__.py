"""Headrace's models and kernels inside vLLM.

vLLM imports this file in each of its processes, whether or not Headrace is chosen, so the rest loads on demand.
"""

from headrace.errors import UserError

ARCHITECTURE = "HeadraceForCausalLM"
# vLLM's extension points change from one release to the next.
OLDEST = (0, 26)
NEWEST = (0, 36)


def register() -> None:
    """The `vllm.general_plugins` entry point. It adds one architecture, and replaces none."""
    from vllm import ModelRegistry

    ModelRegistry.register_model(ARCHITECTURE, f"{__name__}:{ARCHITECTURE}")


def check_version(version: str) -> None:
    release = tuple(map(int, version.split(".")[:2]))
    if not OLDEST <= release <= NEWEST:
        oldest = ".".join(map(str, OLDEST))
        newest = ".".join(map(str, NEWEST))
        raise UserError(f"Headrace serves vLLM {oldest} to {newest}, and this is vLLM {version}")


def __getattr__(name: str) -> type:
    """The model class. The version is checked first, since another release may fail at any import."""
    if name != ARCHITECTURE:
        raise AttributeError(name)
    import vllm

    check_version(vllm.__version__)
    from headrace.vllm_plugin.model import HeadraceForCausalLM

    return HeadraceForCausalLM
