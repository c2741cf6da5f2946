"""Each format's reader on single matrices, at any cut, and the configs that are accepted or refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import packed_formats, quantized_models

from headrace import LLM, ops
from headrace.backends import Backend, Place
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.models.sources import open_weights
from headrace.parallel import Shard
from headrace.quantization import choose_format
from headrace.transfer.fingerprint import Fingerprint

NAME = "mlp.up_proj.weight"
ROWS = 40
COLUMNS = 384
WHOLE = [Shard.all_of(ROWS), Shard.all_of(COLUMNS)]
CUTS = [(0, 384), (0, 96), (96, 192), (48, 144), (200, 384), (7, 108), (0, 33)]
NAMES = [*quantized_models.PRESETS, *packed_formats.WRITERS]
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


def random_weight(dtype=torch.float32):
    return (0.05 * torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(0))).to(dtype)


def save(folder, name, tensors=None):
    """Writes a checkpoint of one matrix, unless others are given, and returns the weights that it stands for."""
    (folder / "config.json").write_text(json.dumps(CONFIG))
    stored = restored = tensors or {NAME: random_weight()}
    if name:
        stored, restored = quantized_models.write(stored, folder, name)
    save_file(stored, folder / "model.safetensors")
    return restored


def edit_config(folder, change):
    settings = json.loads((folder / "config.json").read_text())
    change(settings["quantization_config"])
    (folder / "config.json").write_text(json.dumps(settings))


def open_format(folder, **options):
    checkpoint = Checkpoint(EngineConfig(model=str(folder), **options))
    backend = Backend(Place(torch.device("cpu")), torch.float32)
    return choose_format(checkpoint)(open_weights(checkpoint, backend.device), backend)


def read(reader, shards=WHOLE):
    matrix = reader.empty(NAME, shards)
    reader.read_into(NAME, shards, matrix)
    return matrix


def assert_is(matrix, expected):
    torch.testing.assert_close(ops.dequantize(matrix, torch.float32), expected.float(), rtol=1e-6, atol=0)


def assert_every_cut_is(reader, expected):
    for start, stop in CUTS:
        columns = Shard(start, stop, COLUMNS)
        matrix = read(reader, [Shard(3, 29, ROWS), columns])
        assert_is(matrix, expected[3:29, start:stop])
        assert matrix.group % (16 if matrix.is_fp4 else 32) == 0

        stack = reader.empty(NAME, [Shard.all_of(2), WHOLE[0], columns])
        reader.read_into(NAME, [WHOLE[0], columns], stack[1])
        assert_is(stack[1], expected[:, start:stop])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_any_shard_equals_that_part_of_the_dequantized_weight(tmp_path, name):
    expected = save(tmp_path, name)[NAME]
    assert 0 < (expected - random_weight()).std() < 0.01
    assert_every_cut_is(open_format(tmp_path), expected)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", [None, "fp8-static"])
def test_integers_at_load_are_the_same_weights_under_any_cut(tmp_path, monkeypatch, name, bits):
    monkeypatch.setattr("headrace.quantization.formats.VALUES_AT_ONCE", 16 * COLUMNS)
    expected = ops.dequantize(ops.quantize_weights(save(tmp_path, name)[NAME], bits), torch.float32)
    assert_every_cut_is(open_format(tmp_path, quantization=f"int{bits}"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, bits", [("W4A16", 4.5), ("MXFP4A16", 4.5), ("gptq", 4.25), ("gptq-ordered", 4.375), ("awq", 4.375)]
)
def test_a_whole_matrix_takes_only_its_codes_its_zeros_and_16_bit_scales(tmp_path, name, bits):
    save(tmp_path, name, {NAME: random_weight(torch.bfloat16)})
    matrix = read(open_format(tmp_path))
    parts = [part for part in (matrix.values, matrix.scales, matrix.zeros) if part is not None]
    assert 8 * sum(part.nbytes for part in parts) == bits * ROWS * COLUMNS


@pytest.mark.slow
def test_fp8_without_activations_keeps_its_16_bit_scales(tmp_path):
    save(tmp_path, "FP8_DYNAMIC", {NAME: random_weight(torch.bfloat16)})
    with_activations = read(open_format(tmp_path))
    edit_config(tmp_path, lambda config: config["config_groups"]["group_0"].update(input_activations=None))
    weights_only = read(open_format(tmp_path))
    assert with_activations.scales.dtype == torch.float32 and weights_only.scales.dtype == torch.bfloat16
    assert_is(weights_only, ops.dequantize(with_activations, torch.float32))


def test_each_option_that_rounds_the_weights_has_its_own_fingerprint(tmp_path):
    save(tmp_path, None)
    options = [EngineConfig(model=str(tmp_path), quantization=each) for each in (None, "fp8", "int8", "int4")]
    assert len({Fingerprint(Checkpoint(each)).finish("pages") for each in options}) == len(options)


def test_a_layer_that_never_runs_quantized_is_dequantized_in_bands(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.quantization.formats.VALUES_AT_ONCE", 16 * COLUMNS)
    expected = save(tmp_path, "gptq-ordered")[NAME]
    assert torch.equal(read(open_format(tmp_path).for_tensors()), expected)


def test_a_gptq_zero_of_0_leaves_its_neighbors_alone(tmp_path):
    weight = random_weight()
    weight[::3] = weight[::3].abs()
    expected = save(tmp_path, "gptq-ordered", {NAME: weight})[NAME]
    assert_is(read(open_format(tmp_path)), expected)


@pytest.mark.parametrize("name", ["gptq-ordered", "gptq-8-ordered", "awq", "modelopt-nvfp4"])
def test_dummy_weights_are_laid_out_as_the_checkpoints(tmp_path, name):
    save(tmp_path, name)
    real = read(open_format(tmp_path))
    dummy = read(open_format(tmp_path, load_format="dummy"))
    for field in ("bits", "group", "is_fp4", "stored_columns"):
        assert getattr(dummy, field) == getattr(real, field)
    weights = ops.dequantize(dummy, torch.float32)
    assert abs(weights.mean()) < 1e-3 and 0.01 < weights.std() < 0.025


def test_projections_with_different_orders_never_share_a_matrix(tmp_path):
    other = "elsewhere.gate_proj.weight"
    save(tmp_path, "gptq-ordered", {NAME: random_weight(), other: random_weight()})
    reader = open_format(tmp_path)
    assert reader.for_matrices([NAME, NAME]).is_quantized
    assert not reader.for_matrices([NAME, other]).is_quantized
    with pytest.raises(UserError, match=r"gate_proj\.weight has another activation order"):
        reader.read_into(other, WHOLE, read(reader))


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"desc_act": False}, "g_idx holds an activation order"),
        ({"group_size": 128}, "g_idx does not deal 384 columns"),
        ({"bits": 8}, r"qweight has shape \[48, 40\]"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(tmp_path, change, cause):
    save(tmp_path, "gptq-ordered")
    edit_config(tmp_path, lambda config: config.update(change))
    with pytest.raises(UserError, match=cause):
        read(open_format(tmp_path))


@pytest.mark.parametrize("word", ["scales", "qzeros", "g_idx"])
def test_a_missing_tensor_is_named(tmp_path, word):
    save(tmp_path, "gptq-ordered")
    file = tmp_path / "model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items() if not key.endswith(word)}, file)
    with pytest.raises(UserError, match=f"lacks the tensor mlp.up_proj.{word}"):
        read(open_format(tmp_path))


def test_modelopts_own_config_file_is_read(tmp_path):
    expected = save(tmp_path, "modelopt-fp8")[NAME]
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    settings = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_is(read(open_format(tmp_path, quantization="modelopt")), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_algo": "FP8", "kv_cache_scheme": "FP8", "producer": {"name": "modelopt", "version": "0.31.0"}},
        {"quantization": {"quant_algo": "FP8"}, "producer": {"name": "modelopt"}},
    ],
)
def test_modelopt_need_not_name_its_method(tmp_path, settings):
    expected = save(tmp_path, "modelopt-fp8")[NAME]
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": settings}))
    assert_is(read(open_format(tmp_path, quantization="modelopt")), expected)


def test_the_older_key_of_compressed_tensors_is_read(tmp_path):
    expected = save(tmp_path, "W4A16-ordered")[NAME]
    file = tmp_path / "config.json"
    file.write_text(file.read_text().replace('"quantization_config"', '"compression_config"'))
    assert_is(read(open_format(tmp_path)), expected)


def weights_of(config):
    return config["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    "name, change, asked",
    [
        ("W4A16-ordered", {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, None),
        ("W4A16-ordered", {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}, None),
        ("gptq", {"dynamic": {"-:.*lm_head": {}}, "desc_act": True, "static_groups": True}, "gptq_marlin"),
        ("awq", {"version": "GEMM", "zero_point": True}, "auto_awq"),
    ],
)
def test_settings_that_do_not_change_the_weights_are_accepted(tmp_path, name, change, asked):
    expected = save(tmp_path, name)[NAME]
    edit_config(tmp_path, lambda config: config.update(change))
    assert_is(read(open_format(tmp_path, quantization=asked)), expected)


def test_a_checkpoint_that_quantizes_only_its_cache_is_read_as_it_is(tmp_path):
    expected = save(tmp_path, None)[NAME]
    declared = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": {"num_bits": 8}}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": declared}))
    assert_is(read(open_format(tmp_path)), expected)


@pytest.mark.parametrize(
    "name, change, cause",
    [
        ("gptq", lambda config: config.update(bits=3), r"3 - at `\$.bits"),
        ("gptq", lambda config: config.update(group_size=16), "group_size is 16"),
        ("gptq", lambda config: config.update(checkpoint_format="marlin"), "'marlin'"),
        ("gptq", lambda config: config.update(is_marlin_format=True), "is_marlin_format"),
        ("gptq", lambda config: config.update(dynamic={"+:.*mlp": {"bits": 8}}), "dynamic gives"),
        ("gptq", lambda config: config.update(quant_method="quark"), "'quark'"),
        ("awq", lambda config: config.update(version="gemv"), "'gemv'"),
        ("awq", lambda config: config.update(backend="llm-awq"), "'llm-awq'"),
        ("modelopt-nvfp4", lambda config: config.update(quant_algo="NVFP4_AWQ"), "'NVFP4_AWQ'"),
        ("W4A16-ordered", lambda config: config.update(format="mixed-precision"), "'mixed-precision'"),
        ("W4A16-ordered", lambda config: config.update(format="nvfp4-pack-quantized"), "type 'int'"),
        ("W4A16-ordered", lambda config: config.update(sparsity_config={"format": "sparse-bitmask"}), "sparse-bitmask"),
        ("W4A16-ordered", lambda config: weights_of(config).update(num_bits=2), "num_bits"),
    ],
)
def test_other_schemes_are_refused_before_the_weights_are_looked_for(tmp_path, name, change, cause):
    save(tmp_path, name)
    edit_config(tmp_path, change)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match=cause):
        LLM(tmp_path, skip_tokenizer_init=True, device="cpu", data_parallel_size=2)
