"""Tile tables: their format, the search for one, and the shipped ones."""

import json
from dataclasses import replace

import pytest
import torch
from support.kernel_cases import H100_INFO, random_projection

from trainer_ext.kernels.gemm import tables
from trainer_ext.kernels.gemm.config import ROLES, UP, GemmConfig, LayerShape, fit_to_shared_memory, operand_format
from trainer_ext.kernels.gemm.tables import H100, H200, file_name, find_table, load_config_table, read_table
from trainer_ext.kernels.operands import DeviceInfo
from trainer_ext.tuning.candidates import roles_to_tune

QWEN = LayerShape(128, 768)
CONFIG = GemmConfig(128, 256, 128, 8, 4)
SHIPPED_SHAPES = [
    LayerShape(128, 384),
    LayerShape(128, 1536, format="fp8"),
    LayerShape(256, 2048, format="fp8"),
    LayerShape(0, 576, 7168, "fp8"),
    *(
        LayerShape(*sizes, format)
        for sizes in ((128, 768, 0), (0, 4096, 2048), (0, 512, 2048), (0, 2048, 4096))
        for format in ("bf16", "fp8", "nvfp4")
    ),
]
SHIPPED = [(shape, device) for shape in SHIPPED_SHAPES for device in (H100, H200)]
VLLM_TABLE = '{"1": {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "num_warps": 4, "num_stages": 3}}'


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
    arguments = QWEN, DeviceInfo("NVIDIA H200 NVL", 2**20), 2, tmp_path
    load_config_table(*arguments)
    assert not caplog.messages  # A layer that only the Hopper kernel runs uses no table.
    for m in (64, 4096):
        load_config_table(*arguments).lookup(UP, m, 16)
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
        lambda text: text.replace('"m": 128', '"m": 128, "kernel": "hopper"'),
        lambda text: text.replace('"tile"', '"tiles"'),
        lambda text: text.replace('"format_version": 1', '"format_version": 2'),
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
def test_format_1s_keys_map_to_the_config(optional_keys, swap_ab):
    tile = {"m": 16, "n": 64, "k": 128, "warps": 4, "stages": 3, **optional_keys}
    measured = tables.measured_configs({"steps": {"up_a8": [{"rows_per_expert": 2, "tile": tile}]}})
    expected = GemmConfig(block_m=16, block_n=64, block_k=128, num_warps=4, num_stages=3, swap_ab=swap_ab)
    assert measured == {"up_a8": {2.0: expected}}


def test_a_shipped_table_is_written_back_byte_for_byte(tmp_path):
    path = tables.SHIPPED / file_name(LayerShape(128, 768, format="fp8"), H100)
    table = read_table(path)
    configs = tables.measured_configs(table)
    entries = {
        name: [
            tables.table_entry(e["rows_per_expert"], configs[name][e["rows_per_expert"]], e["us"], e["heuristic_us"])
            for e in stored
        ]
        for name, stored in table["steps"].items()
    }
    tables.write_table(tmp_path / path.name, table["measured_with"], entries)
    assert (tmp_path / path.name).read_text() == path.read_text()


def test_the_shipped_tables_are_complete_and_measured_on_their_own_device():
    assert {path.name for path in tables.SHIPPED.glob("*.json")} == {file_name(*each) for each in SHIPPED}
    distinct = set()
    for shape, device in SHIPPED:
        table = read_table(tables.SHIPPED / file_name(shape, device))
        conditions = table["measured_with"]
        assert tables.device_key(conditions["device"]) == device and conditions["triton"]
        expected = {
            role.name: [tokens * conditions["top_k"] / (shape.num_experts or 1) for tokens in token_counts]
            for role, token_counts in roles_to_tune(shape, H100_INFO).items()
        }
        assert {name: sorted(entries) for name, entries in tables.measured_configs(table).items()} == expected
        distinct.add(json.dumps(table["steps"]))
    assert len(distinct) == len(SHIPPED)  # None is a copy of another device's.


def test_the_grouped_gemm_takes_its_config_from_the_shipped_tables(tmp_path):
    pytest.importorskip("triton")
    from trainer_ext.kernels.gemm.dispatch import GemmDispatcher

    rank = 12  # The Hopper kernel does not support it.
    for shape, device in SHIPPED:
        gemm = GemmDispatcher(load_config_table(shape, replace(H100_INFO, name=device), 2, tmp_path))
        format = shape.format.replace("bf16", "plain")
        projection = random_projection(1, 256, 256, rank, torch.bfloat16, format, device="meta")
        for name, entries in tables.measured_configs(read_table(tables.SHIPPED / file_name(shape, device))).items():
            role = ROLES[name]
            for rows_per_expert, config in entries.items():
                m = int(rows_per_expert * (shape.num_experts or 1))
                selected = gemm.select(role, m, torch.bfloat16, projection)
                if role.dense and not role.transposed and m <= 128:
                    assert selected.kernel == "split_k"
                else:
                    limit = H100_INFO.shared_memory
                    assert selected == fit_to_shared_memory(config, limit, operand_format(role, shape), rank, 2)
