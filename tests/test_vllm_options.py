"""vLLM's options and its spellings of them, short of running a model."""

import ast
import json
import os
import shlex
from pathlib import Path

import pytest

from headrace import cli, vllm_plugin
from headrace.config import EngineConfig, Speculation
from headrace.errors import UserError
from headrace.server.config import ServerConfig
from headrace.vllm_options.table import OPTIONS, ROWS, SHORT_FLAGS, Supported

WHEELS = Path(__file__).parents[1] / "build" / "vllm"
SOURCES = ("engine/arg_utils.py", "entrypoints/*/cli_args.py", "entrypoints/llm.py")


@pytest.fixture
def parse(monkeypatch):
    """From what follows `serve` to the options that the server would start with."""
    started = []
    monkeypatch.setattr("headrace.cli.serve.start_logging", lambda: None)
    monkeypatch.setattr("headrace.server.lifecycle.serve", lambda *configs: started.append(configs))

    def parse(line):
        cli.main(["serve", *shlex.split(line)])
        return started.pop()

    return parse


def flags_in(tree):
    """The spellings of each flag that this source adds by name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "add_argument":
            spellings = [each.value for each in node.args if isinstance(each, ast.Constant)]
            if spellings and spellings[0].startswith("--"):
                yield [each.removeprefix("-").replace("-", "_") for each in spellings]


def keywords_in(tree):
    """The fields of the classes that become flags, and the arguments of `LLM`."""
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name.endswith("Args"):
            yield from (each.target.id for each in node.body if isinstance(each, ast.AnnAssign))
        if isinstance(node, ast.ClassDef) and node.name == "LLM":
            (init,) = [each for each in node.body if getattr(each, "name", None) == "__init__"]
            yield from (each.arg for each in init.args.args[1:] + init.args.kwonlyargs)


@pytest.mark.parametrize("version", [vllm_plugin.OLDEST, vllm_plugin.NEWEST])
def test_the_table_has_every_option_of_vllms_wheel(version):
    wheel = WHEELS / "{}.{}.0".format(*version)
    if not (wheel / "installed").exists() and not os.environ.get("CI"):
        pytest.skip(f"{wheel} is missing; `make test` puts it there")
    names = set()
    for source in SOURCES:
        (file,) = (wheel / "vllm").glob(source)
        tree = ast.parse(file.read_bytes())
        names |= {name for name in keywords_in(tree) if not name.startswith("_")}
        for spellings in flags_in(tree):
            long = [each.removeprefix("_") for each in spellings if each.startswith("_")]
            names.update(long)
            assert all(SHORT_FLAGS[each] == long[0] for each in spellings if not each.startswith("_"))
    assert {"max_model_len", "ssl_keyfile", "headless"} <= names
    assert not names - OPTIONS.keys()


def test_the_table_names_each_option_once_and_calls_supported_just_what_we_have():
    assert len(ROWS) == len(OPTIONS)
    ours = {*EngineConfig.__struct_fields__, *ServerConfig.__struct_fields__, "config", "disable_log_requests"}
    assert {name for name, entry in ROWS if isinstance(entry, Supported)} == ours & OPTIONS.keys()


MTP = Speculation(method="mtp", num_speculative_tokens=3)
NIXL = '{"kv_connector": "NixlConnector", "kv_role": "kv_producer", "kv_load_failure_policy": "fail"}'
DIRECTORY = """{"kv_connector": "ExampleConnector", "kv_connector_extra_config": {"shared_storage_path": "/p"}}"""
BOTH = f'{{"kv_connector": "MultiConnector", "kv_connector_extra_config": {{"connectors": [{NIXL}, {DIRECTORY}]}}}}'


@pytest.mark.parametrize(
    "line, wanted",
    [
        (
            "m -tp 4 -dcp=2 -ep",
            {"tensor_parallel_size": 4, "decode_context_parallel_size": 2, "enable_expert_parallel": True},
        ),
        (
            "--model=m --max_model_len 32k --max-num-batched-tokens=2K",
            {"max_model_len": 32_000, "max_num_batched_tokens": 2048},
        ),
        ("--trust-remote-code --swap-space 4 -O3 -pp 1 m --max-model-len auto", {}),
        ("m --max-model-len -1 --no-enable-lora -cc.mode 3 --tokenizer-mode auto", {}),
        ("m --speculative-config.method mtp -sc.num_speculative_tokens=3", {"speculative_config": MTP}),
        ("m --spec-method mtp --spec-tokens 3", {"speculative_config": MTP}),
        (
            "m --hf_overrides.a_b.c=False --hf-overrides.d+ x,y",
            {"hf_overrides": {"a_b": {"c": False}, "d": ["x", "y"]}},
        ),
        ("m --kv-cache-dtype bfloat16", {"dtype": "bfloat16"}),
        (
            "m -dp 16 -dpl 4 -dpr 8 -dpa 10.0.0.1 -dpp 7000 --headless",
            {"data_parallel_size": 16, "nnodes": 4, "node_rank": 2, "master_addr": "10.0.0.1", "master_port": 7000},
        ),
        (f"m --kv-transfer-config '{BOTH}'", {"kv_role": "kv_producer", "kv_pool": "/p"}),
    ],
)
def test_vllms_spellings(parse, line, wanted):
    assert parse(line)[0] == EngineConfig(model="m", **wanted)


@pytest.mark.parametrize(
    "line, cause",
    [
        ("m --lora-modules a=b c=d -pp 2", "(?s)lora_modules: .*merge.*pipeline_parallel_size: .*nnodes"),
        ("m --middleware auth.check", "middleware: .*proxy"),
        ("m --kv-cache-dtype fp8_e5m2", "fp8_e5m2.*it takes auto, fp8"),
        ("m --device-ids 0", "CUDA_VISIBLE_DEVICES"),
        ("m --logprobs-mode processed_logprobs", "raw logits"),
        ("m -sc.method eagle3 -sc.model other", "no draft models"),
        ("m --dtype float32 --kv-cache-dtype bfloat16", "implies dtype=bfloat16"),
        ("m -dp 4 -dpl 2 -dpr 2", "needs headless"),
        ("m -dp 4 -dpl 3", "must divide"),
        ("m --headless", "needs node_rank"),
        ("m --kv-transfer-config.kv_connector LMCacheConnectorV1", "it has NixlConnector"),
        ("--served-model-name a m", "needs a model"),
    ],
)
def test_a_refusal_gives_the_reason_and_the_nearest_thing(parse, line, cause):
    with pytest.raises(SystemExit, match=cause):
        parse(line)


def test_needless_options_are_named_once(caplog):
    config = EngineConfig.from_options(model="m", swap_space=4, disable_log_stats=True, enable_lora=False)
    assert config == EngineConfig(model="m")
    (record,) = caplog.records
    assert record.getMessage().endswith(": swap_space, disable_log_stats, enable_lora")
    with pytest.raises(UserError, match="did you mean max_model_len"):
        EngineConfig.from_options(model="m", max_model_length=8)


def test_mooncakes_store_is_found_as_vllm_finds_it(tmp_path, monkeypatch):
    file = tmp_path / "mooncake.json"
    file.write_text(json.dumps({"master_server_address": "127.0.0.1:50051", "global_segment_size": "2GB"}))
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(file))
    config = EngineConfig.from_options(model="m", kv_transfer_config={"kv_connector": "MooncakeStoreConnector"})
    assert (config.kv_pool, config.pool_bytes) == ("mooncake://127.0.0.1:50051", 2**31)


CONFIG_FILE = """\
model: m
revision: 1.10
max_model_len: 8k
api-key: [old, 0123]
served-model-name: [a, 0123]
allowed-origins: ["https://a.example"]
no-enable-prefix-caching: true
enforce-eager: false
disable-log-requests: true
speculative-config:
  method: mtp
  num_speculative_tokens: 3
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_fills_in_what_the_command_line_leaves_out(parse, tmp_path, encoding):
    file = tmp_path / "flags.yaml"
    file.write_text(CONFIG_FILE, encoding=encoding, newline="\r\n")
    engine, server = parse(f"--api-key new --config {file} --max-model-len 64")
    assert engine == EngineConfig(
        model="m", revision="1.10", max_model_len=64, enable_prefix_caching=False, speculative_config=MTP
    )
    assert server.api_keys == ["new"] and server.served_model_name == ["a", "0123"]
    assert server.origins == {"https://a.example"} and not server.enable_log_requests


@pytest.mark.parametrize(
    "text, cause", [("prot: 1", "prot"), ("port: x", "--port"), ("- a", "lines"), ("a: [", "line")]
)
def test_a_bad_config_file_is_named(parse, tmp_path, text, cause):
    file = tmp_path / "flags.yaml"
    file.write_text(text)
    with pytest.raises(SystemExit, match=f"(?s)flags.yaml: .*{cause}"):
        parse(f"m --config {file}")
