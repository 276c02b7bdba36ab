"""Tile tables: their format, the search for one, and the shipped ones."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from support.kernel_cases import H100_INFO, SWIGLU, recorded_launches
from tune_tables import FORMATS, OTHER_MODELS, SHAPES, layers_to_tune

from trainer_ext.kernels.gemm import tables
from trainer_ext.kernels.gemm.config import ROLES, UP, GemmConfig, LayerShape
from trainer_ext.kernels.gemm.hopper.support import hopper_config
from trainer_ext.kernels.gemm.selector import GemmSelector
from trainer_ext.kernels.gemm.tables import H100, H200, file_name, find_table, read_table
from trainer_ext.kernels.operands import DeviceInfo, Lora, Projection, Weight
from trainer_ext.kernels.quant.quant_ref import quantize
from trainer_ext.platforms.capabilities import device_info
from trainer_ext.platforms.device import Device
from trainer_ext.tuning.candidates import roles_to_tune
from trainer_ext.tuning.layer import Layer

QWEN = LayerShape(128, 768)
CONFIG = GemmConfig(128, 256, 128, 8, 4)
VLLM_TABLE = '{"1": {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "num_warps": 4, "num_stages": 3}}'


def shape_and_device(path):
    name = tables.FILE_NAME.fullmatch(path.name)
    format = next(format for format, suffix in tables.FORMAT_SUFFIXES.items() if suffix == name["suffix"])
    sizes = name["num_experts"] or 0, name["expert_n"] or name["n"], name["k"] or 0
    return LayerShape(*map(int, sizes), format), name["device"]


SHIPPED = [shape_and_device(path) for path in sorted(tables.SHIPPED.glob("*.json"))]


def put_table(folder, shape=QWEN, device=H200):
    path = folder / file_name(shape, device)
    tables.write_table(path, {}, {"up": [tables.table_entry(64, CONFIG, 1, 1)]})
    return path


@pytest.mark.parametrize(
    ("name", "device", "kind"),
    [
        ("NVIDIA H200", H200, "exact"),
        ("NVIDIA H200 NVL", H200, "family"),
        ("NVIDIA GH200 144G HBM3e", H200, "family"),
        ("NVIDIA H100 80GB HBM3", H100, "exact"),
        ("NVIDIA GH200 480GB", H100, "family"),
        ("NVIDIA GH200 120GB", H100, "family"),
        ("NVIDIA H100 PCIe", H100, "family"),
        ("NVIDIA H100 NVL", H100, "family"),
        ("NVIDIA H800", H100, "family"),
        ("NVIDIA H20", None, "heuristic"),
        ("NVIDIA H20-3e", None, "heuristic"),
        ("NVIDIA GB200", None, "heuristic"),
        ("Intel(R) Arc(TM) B580 [0xe20b]", None, "heuristic"),
    ],
)
def test_which_tables_a_device_takes(name, device, kind, tmp_path):
    match = find_table(QWEN, name, tmp_path)
    assert match.kind == kind
    assert match.path == (tables.SHIPPED / f"E=128,N=768,device_name={device}.json" if device else None)


def test_the_order_of_the_search(tmp_path, monkeypatch):
    user = tmp_path / "user"
    shipped = tmp_path / "shipped"
    name = "NVIDIA H200 NVL"
    monkeypatch.setattr(tables, "SHIPPED", shipped)
    put_table(user, LayerShape(128, 768, format="fp8"))
    put_table(user, LayerShape(0, 768, 128))
    put_table(user, QWEN, H100)
    assert find_table(QWEN, name, user).kind == "heuristic"
    each_better_than_the_last = [
        (user, LayerShape(8, 14336), name, "nearest"),
        (shipped, LayerShape(128, 384), H200, "nearest"),
        (shipped, QWEN, H200, "family"),
        (user, QWEN, H200, "family"),
        (shipped, QWEN, name, "exact"),
        (user, QWEN, name, "exact"),
    ]
    for folder, shape, device, kind in each_better_than_the_last:
        path = put_table(folder, shape, device)
        match = find_table(QWEN, name, user)
        assert (match.path, match.kind) == (path, kind)


def test_one_line_says_which_table_and_how_to_tune(tmp_path, caplog):
    path = put_table(tmp_path)
    selector = GemmSelector.load(QWEN, DeviceInfo("NVIDIA H200 NVL", 2**20, hopper=True), 2, tmp_path)
    layer = Layer(QWEN, 2048, 8, SWIGLU)
    assert selector.select(layer.problem(UP, 64, 16)).kernel == "hopper" and not caplog.messages
    for tokens in (64, 4096):
        selector.select(replace(layer, dtype=torch.float16).problem(UP, tokens, 16))
    (line,) = caplog.messages
    assert f"{path} (family match)" in line and "trainer-ext tune" in line


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-20],
        lambda _: "",
        lambda _: "[" * 10**5,
        lambda _: VLLM_TABLE,
        lambda _: "\udcff\udcfe\0",
        lambda text: text.replace('"m": 128', '"m": 100'),
        lambda text: text.replace('"m": 128', '"block_m": 128'),
        lambda text: text.replace('"grouped"', '"hopper"'),
        lambda text: text.replace('"grouped"', '"cutlass"'),
        lambda text: text.replace('"grouped"', '["grouped"]'),
        lambda text: text.replace('"kernel": "grouped", ', ""),
        lambda text: text.replace('"grouped"', '"split_k"').replace('"k": 128', '"k": 512'),
        lambda text: text.replace('"format_version": 2', '"format_version": 1'),
        lambda text: text.replace('"rows_per_expert": 64', '"rows_per_expert": 1' + "0" * 400),
        lambda text: text.replace('"tile"', '"tiles"'),
        lambda text: text.replace('"format_version": 2', '"format_version": 3'),
        lambda text: text.replace('"rows_per_expert": 64', '"rows_per_expert": "many"'),
    ],
)
def test_a_damaged_or_foreign_table_is_skipped_by_name(tmp_path, caplog, damage):
    path = put_table(tmp_path)
    path.write_bytes(damage(path.read_text()).encode(errors="surrogateescape"))
    assert find_table(QWEN, H200, tmp_path).path == tables.SHIPPED / path.name
    assert f"Skipping the tile table {path}" in caplog.text


@pytest.mark.parametrize(
    ("optional_keys", "swap_ab"), [({}, False), ({"swap": True}, True), ({"swap": False, "kernel": "tiled"}, False)]
)
def test_a_table_of_version_1_opens_whole_as_the_grouped_kernels(optional_keys, swap_ab, tmp_path):
    tile = {"m": 16, "n": 64, "k": 128, "warps": 4, "stages": 3, **optional_keys}
    entry = {"rows_per_expert": 2, "tile": tile, "us": 9.5, "heuristic_us": 11.0}
    stored = {"format": tables.FORMAT, "format_version": 1, "measured_with": {"rank": 16}, "steps": {"up_a8": [entry]}}
    path = tmp_path / file_name(QWEN, "Some GPU")
    path.write_text(json.dumps(stored))
    expected = GemmConfig(block_m=16, block_n=64, block_k=128, num_warps=4, num_stages=3, swap_ab=swap_ab)
    assert find_table(QWEN, "Some GPU", tmp_path).measured == {"up_a8": {2.0: {"grouped": expected}}}
    migrated = entry | {"tile": tile | {"kernel": "grouped"}}
    assert read_table(path) == stored | {"format_version": 2, "steps": {"up_a8": [migrated]}}
    assert json.loads(path.read_text()) == stored


def test_an_entry_for_a_fixed_reduction_order_is_read_and_not_selected(tmp_path):
    fixed = {"rows_per_expert": 64, "tile": {"kernel": "split_k", "splits": 4}, "reduction_order": "batch_invariant"}
    tables.write_table(tmp_path / file_name(QWEN, H200), {}, {"up": [fixed, tables.table_entry(64, CONFIG, 1, 1)]})
    assert find_table(QWEN, H200, tmp_path).measured == {"up": {64.0: {"grouped": CONFIG}}}


def test_a_shipped_table_is_written_back_byte_for_byte(tmp_path):
    path = tables.SHIPPED / file_name(LayerShape(128, 768, format="fp8"), H100)
    table = read_table(path)
    configs = tables.measured_configs(table)

    def rewritten(name, entry):
        rows = entry["rows_per_expert"]
        return tables.table_entry(
            rows, configs[name][rows][entry["tile"]["kernel"]], entry["us"], entry["heuristic_us"]
        )

    entries = {name: [rewritten(name, entry) for entry in stored] for name, stored in table["steps"].items()}
    tables.write_table(tmp_path / path.name, table["measured_with"], entries)
    assert (tmp_path / path.name).read_text() == path.read_text()


@pytest.fixture(scope="module")
def tuned_layers(tmp_path_factory):
    """The benchmarks' models' layers, as the tuner measures them."""
    pytest.importorskip("triton")
    from trainer_ext.tuning.tuner import open_tables

    layers = [layer for name in (*SHAPES, *OTHER_MODELS) for layer in layers_to_tune(name, FORMATS)]
    return [table.layer for table in open_tables(layers, H100_INFO, tmp_path_factory.mktemp("tables"))]


def test_the_shipped_tables_are_complete_and_measured_on_their_own_device(tuned_layers):
    assert set(SHIPPED) == {(layer.shape, device) for layer in tuned_layers for device in (H100, H200)}
    distinct = set()
    for shape, device in SHIPPED:
        table = read_table(tables.SHIPPED / file_name(shape, device))
        conditions = table["measured_with"]
        assert tables.device_key(conditions["device"]) == device and conditions["triton"]
        measured = tables.measured_configs(table)
        roles = roles_to_tune(shape, H100_INFO)
        assert set(measured) == {role.name for role in roles}
        for role, token_counts in roles.items():
            rows = {tokens * conditions["top_k"] / (shape.num_experts or 1) for tokens in token_counts}
            assert rows <= set(measured[role.name])
        distinct.add(json.dumps(table["steps"]))
    assert len(distinct) == len(SHIPPED)  # None is a copy of another device's.


def launched_config(gemm, layer, role, tokens, rank):
    """Return the kernel and tile of the GEMM that a projection launches."""
    from trainer_ext.kernels.gemm.dispatch import begin_gemm
    from trainer_ext.kernels.moe.permute import SortedTokens

    problem = layer.problem(role, tokens, rank)
    num_experts, n, k = problem.weight_shape
    projection = meta_projection(num_experts, n, k, problem.weight_format, problem.parts, rank, layer.dtype)
    x = meta(tokens if role.gather else problem.m, n if role.transposed else k, dtype=layer.dtype)
    ids = meta(problem.m, dtype=torch.int32)
    routing = (
        None if role.dense else SortedTokens(ids, meta(num_experts + 1, dtype=torch.int32), ids, ids, ids, layer.top_k)
    )
    config = gemm.select(role, problem.m, layer.dtype, projection, problem.activation)
    with recorded_launches(run=False, arguments=True) as launches:
        _, finish = begin_gemm(role, x, projection, routing, config, gemm.device_info, problem.activation)
        finish()
    name, launch = next((name, launch) for name, launch in reversed(launches) if is_main_gemm(name, launch))
    blocks = launch["BLOCK_M"], launch["BLOCK_N"], launch["BLOCK_K"]
    if name == "_hopper_gemm_kernel":
        return hopper_config(*blocks, launch["NUM_STAGES"])
    kernel = "split_k" if launch["k_per_split"] else "grouped"
    return GemmConfig(*blocks, launch["num_warps"], launch["num_stages"], launch["SWAP_AB"], kernel)


def is_main_gemm(name, launch):
    return name == "_hopper_gemm_kernel" or (name == "_grouped_gemm_kernel" and launch["out_scale"] is None)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@cache
def meta_projection(num_experts, n, k, format, parts, rank, dtype):
    matrices = meta(num_experts, n, k, dtype=dtype)
    weight = Weight(matrices) if format == "plain" else quantize(matrices, format, parts)
    return Projection(
        weight, Lora(matrices.new_empty(num_experts, rank, k), matrices.new_empty(num_experts, rank, n), 1.0)
    )


@pytest.mark.parametrize("device", [H100, H200])
def test_each_shipped_entry_is_what_launches_on_its_device(device, tuned_layers, tmp_path):
    """The other kernels' entries are also, or only, what runs in fp16, which the Hopper kernel lacks."""
    from trainer_ext.kernels.gemm.dispatch import GemmDispatcher

    for layer in tuned_layers:
        shape = layer.shape
        table = read_table(tables.SHIPPED / file_name(shape, device))
        conditions = table["measured_with"]
        info = device_info(Device("cuda", conditions["device"], (9, 0)))
        gemm = GemmDispatcher(GemmSelector.load(shape, info, 2, tmp_path), info)
        for name, by_rows in tables.measured_configs(table).items():
            role = ROLES[name]
            for rows_per_expert, configs in by_rows.items():
                tokens = round(rows_per_expert * (shape.num_experts or 1) / layer.top_k)
                best_by_dtype = {torch.float16: next(each for each in configs.values() if each.kernel != "hopper")}
                if "hopper" in configs:
                    best_by_dtype[torch.bfloat16] = next(iter(configs.values()))
                for dtype, best in best_by_dtype.items():
                    launched = launched_config(gemm, replace(layer, dtype=dtype), role, tokens, conditions["rank"])
                    if best.kernel == "hopper":  # It runs with as many of its stages as fit.
                        launched = replace(launched, num_stages=best.num_stages)
                    assert launched == best, (shape, name, tokens)
