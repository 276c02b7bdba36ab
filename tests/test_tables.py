"""Tile tables: the lookup, the fit to shared memory, the shipped ones and the tuner."""

import json
import re

import pytest
import torch
from tiny import DEVICE, saved, tiny

from trainer_ext.cli import main
from trainer_ext.kernels import tables
from trainer_ext.kernels.operands import Activation
from trainer_ext.kernels.tables import H100, H200, file_name, find_table, load_tiles, read_table
from trainer_ext.kernels.tiles import Chip, Shape, Tile, Tiles, shared_memory
from trainer_ext.tuning.shapes import Layer

QWEN = Shape(128, 768)
BIG = Tile(128, 256, 128, 8, 4)


def put(folder, shape=QWEN, device=H200, tile=BIG):
    path = folder / file_name(shape, device)
    tables.write_table(path, {}, {"up": [tables.table_entry(64, tile, 1, 1)]})
    return path


@pytest.mark.parametrize(
    ("name", "device", "kind"),
    [("NVIDIA H200", H200, "exact"), ("NVIDIA H200 NVL", H200, "family"), ("NVIDIA GH200 144G HBM3e", H200, "family"),
     ("NVIDIA H100 80GB HBM3", H100, "exact"), ("NVIDIA GH200 480GB", H100, "family"),
     ("NVIDIA GH200 120GB", H100, "family"), ("NVIDIA H100 PCIe", H100, "family"), ("NVIDIA H100 NVL", H100, "family"),
     ("NVIDIA H800", H100, "family"), ("NVIDIA H20", None, "heuristic"), ("NVIDIA H20-3e", None, "heuristic"),
     ("NVIDIA GB200", None, "heuristic"), ("Intel(R) Arc(TM) B580 [0xe20b]", None, "heuristic")],
)  # fmt: skip
def test_which_tables_a_device_takes(name, device, kind, tmp_path):
    match = find_table(QWEN, name, tmp_path)
    assert (match.kind, match.path) == (kind, device and tables.SHIPPED / f"E=128,N=768,device_name={device}.json")


def test_the_order_of_the_lookup(tmp_path, monkeypatch):
    user, shipped, name = tmp_path / "user", tmp_path / "shipped", "NVIDIA H200 NVL"
    monkeypatch.setattr(tables, "SHIPPED", shipped)
    put(user, Shape(128, 768, 0, "fp8")), put(user, Shape(0, 768, 128)), put(user, QWEN, H100)
    assert find_table(QWEN, name, user).kind == "heuristic"
    better = [(user, Shape(8, 14336), name, "nearest"), (shipped, Shape(128, 384), H200, "nearest"),
              (shipped, QWEN, H200, "family"), (user, QWEN, H200, "family"), (shipped, QWEN, name, "exact"),
              (user, QWEN, name, "exact")]  # fmt: skip
    for *where, kind in better:
        path, match = put(*where), find_table(QWEN, name, user)
        assert (match.path, match.kind) == (path, kind)


def test_one_line_says_which_table_and_how_to_tune(tmp_path, caplog):
    path = put(tmp_path)
    where = QWEN, Chip("NVIDIA H200 NVL", 2**20), 2, tmp_path
    load_tiles(*where)
    assert not caplog.messages  # A layer that only streams uses no table.
    for rows in (64, 4096):
        load_tiles(*where).pick("up", rows, 16)
    (line,) = caplog.messages
    assert f"{path} (family match)" in line and "trainer-ext tune" in line


VLLM = '{"1": {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "num_warps": 4, "num_stages": 3}}'


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:-20], lambda _: "", lambda _: "[" * 10**5, lambda _: VLLM, lambda _: "\udcff\udcfe\0",
     lambda text: text.replace('"m": 128', '"m": 100'), lambda text: text.replace('"tile"', '"tiles"'),
     lambda text: text.replace('"format_version": 1', '"format_version": 2'),
     lambda text: text.replace('"rows_per_expert": 64', '"rows_per_expert": "many"')],
)  # fmt: skip
def test_a_damaged_or_foreign_table_is_skipped_by_name(tmp_path, caplog, damage):
    path = put(tmp_path)
    path.write_bytes(damage(path.read_text()).encode(errors="surrogateescape"))
    assert find_table(QWEN, H200, tmp_path).path == tables.SHIPPED / path.name
    assert f"Skipping the tile table {path}" in caplog.text


@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize("measured", [{}, {"up": {64.0: BIG}}], ids=["heuristic", "borrowed"])
def test_tiles_shrink_to_a_gb10s_shared_memory(format, measured, caplog):
    tiles = Tiles(Shape(128, 768, 0, format), Chip("NVIDIA GB10", 101_376), 2, measured)
    for rows in (8, 512, 8192, 10**6):
        assert shared_memory(tiles.pick("up", rows, 32), format, 32, 2) <= 101_376
    assert caplog.text.count("shrink to fit") == 1


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "mxfp4"])
def test_fp32_activations_take_fp32s_small_tiles_whatever_the_weights(format, tmp_path):
    tiles = load_tiles(Shape(128, 768, 0, format), Chip(H100, 232_448), 4, tmp_path)
    picked = {tiles.pick(step, rows, 16) for step in ("up", "down_grad") for rows in (8, 10**6)}
    assert picked == {Tile(16, 64, 32, 4, 2), Tile(64, 64, 32, 4, 2)}


def test_the_shipped_tables_are_whole_and_measured_on_their_own_device():
    contents = {path.name: read_table(path) for path in tables.SHIPPED.glob("*.json")}
    shapes = [Shape(128, 384), *(Shape(128, 768, 0, format) for format in ("bf16", "fp8", "nvfp4"))]
    sizes = (128, 1536, 0), (256, 2048, 0), (0, 576, 7168), (0, 4096, 2048), (0, 512, 2048), (0, 2048, 4096)
    shapes += [Shape(*each, "fp8") for each in sizes]
    assert {file_name(shape, device) for shape in shapes for device in (H100, H200)} <= contents.keys()
    for name, table in contents.items():
        assert tables.NAME.fullmatch(name)[5] == tables.device_key(table["measured_with"]["device"])
        assert table["measured_with"]["triton"]
    assert len({json.dumps(table["steps"]) for table in contents.values()}) == len(contents)


class TestTuner:
    """The kernels run in Triton's interpreter or on the GPU. The times are given, so that the winner is known."""

    FAST, WRONG = Tile(16, 32, 32, 4, 2), Tile(16, 32, 64, 4, 2)
    LAYER = Layer(Shape(4, 32, 0, "fp32"), 32, 2, Activation())

    @pytest.fixture
    def tuner(self, monkeypatch):
        pytest.importorskip("triton")
        from trainer_ext.tuning import tuner, workbench

        run, self.timed = workbench.Workbench.run, []

        def microseconds(bench, tile):
            self.timed.append(tile)
            if len(self.timed) == self.stop_at:
                raise KeyboardInterrupt
            return {self.FAST: 5.0, self.WRONG: 1.0}.get(tile, 10.0)

        monkeypatch.setattr(tuner, "steps", lambda *_: {"up": (1, 8), "down": (8,), "up_grad": (8,), "down_grad": (8,)})
        monkeypatch.setattr(tuner, "candidates", lambda *_: [Tile(16, 64, 32, 4, 2), self.WRONG, self.FAST])
        monkeypatch.setattr(tuner, "_compile_in_parallel", lambda *_: None)
        monkeypatch.setattr(workbench.Workbench, "microseconds", microseconds)
        monkeypatch.setattr(workbench.Workbench, "run", lambda b, tile: run(b, tile) * (1 + 0.1 * (tile == self.WRONG)))
        return tuner

    def test_it_checks_each_candidate_and_resumes(self, tuner, tmp_path, caplog):
        chip, self.stop_at = Chip("Some GPU", 2**16), 6
        (tmp_path / file_name(self.LAYER.shape, chip.name)).write_text(VLLM)
        with pytest.raises(KeyboardInterrupt):
            tuner.tune([tuner.Table.open(self.LAYER, chip, tmp_path)], DEVICE)
        assert list(find_table(self.LAYER.shape, chip.name, tmp_path).measured) == ["up"]
        tuner.tune([table := tuner.Table.open(self.LAYER, chip, tmp_path)], DEVICE)
        assert len(self.timed) == 6 + 3 * 2 and table.gain() == pytest.approx(2)
        assert f"{self.WRONG} gives a wrong result" in caplog.text
        assert load_tiles(self.LAYER.shape, chip, 4, tmp_path).pick("down_grad", 100, 16) == self.FAST
        assert [path.read_text() for path in tmp_path.iterdir() if path != table.path] == [VLLM]


@pytest.mark.skipif(DEVICE.type != "cpu", reason="needs a machine with no GPU")
def test_there_is_nothing_to_tune_on_a_cpu(tmp_path, capsys):
    assert main(["tune", "--model", saved(tmp_path)]) == 2
    assert "nothing to tune on CPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_command_writes_a_table_that_the_next_run_finds(tmp_path, capsys, monkeypatch):
    from trainer_ext.tuning import candidates, tuner

    monkeypatch.setattr(tuner, "steps", lambda shape, _: {"up": (8,)} if shape.experts else {"dense": (8,)})
    monkeypatch.setattr(candidates, "POOL", candidates.POOL[:1])
    monkeypatch.setattr(candidates, "NARROW", [])
    monkeypatch.setattr(tuner, "WORKER_BYTES", 2**60)
    tiny(dtype=torch.bfloat16).config.save_pretrained(tmp_path / "model")
    assert main(["tune", "--model", str(tmp_path / "model")]) == 0
    assert re.search(r"E=4,N=48,.*: \d\.\d\dx the heuristic", capsys.readouterr().out)
    assert main(["doctor", "--json", "--model", str(tmp_path / "model")]) == 0
    assert json.loads(capsys.readouterr().out)["tables"]["experts"]["match"] == "exact"
