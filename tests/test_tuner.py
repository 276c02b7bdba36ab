"""The tuner and its command. The kernels run, but the times are given, so that the winner is known."""

import json
import re

import pytest
import torch
from support.tiny import DEVICE, saved, tiny

from trainer_ext.cli.main import main
from trainer_ext.kernels.gemm.config import DENSE, DOWN, DOWN_GRAD, UP, UP_GRAD, GemmConfig, LayerShape
from trainer_ext.kernels.gemm.tables import file_name, find_table, load_config_table
from trainer_ext.kernels.operands import Activation, DeviceInfo
from trainer_ext.tuning.shapes import Layer

pytest.importorskip("triton")
from trainer_ext.tuning import candidates, tuner
from trainer_ext.tuning.benchmark import GemmBenchmark

HEURISTIC = GemmConfig(16, 64, 32, 4, 2)
FAST = GemmConfig(16, 32, 32, 4, 2)
WRONG = GemmConfig(16, 32, 64, 4, 2)
LAYER = Layer(LayerShape(4, 32, format="fp32"), hidden=32, top_k=2, activation=Activation())
GPU = DeviceInfo("Some GPU", 2**16)
FOREIGN_TABLE = '{"1": {"BLOCK_SIZE_M": 16}}'


@pytest.fixture
def three_candidates(monkeypatch):
    """Tune HEURISTIC, FAST and WRONG, of which the last gives results that are 10% off."""
    run = GemmBenchmark.run
    monkeypatch.setattr(tuner, "candidate_configs", lambda *_: [HEURISTIC, WRONG, FAST])
    monkeypatch.setattr(tuner, "_compile_in_parallel", lambda *_: None)
    monkeypatch.setattr(GemmBenchmark, "run", lambda self, config: run(self, config) * (1.1 if config == WRONG else 1))


@pytest.mark.usefixtures("three_candidates")
def test_it_checks_each_candidate_and_resumes(tmp_path, caplog, monkeypatch):
    timed = []

    def time_us(_, config):
        timed.append(config)
        if len(timed) == 6:  # Within the third entry.
            raise KeyboardInterrupt
        return {HEURISTIC: 10.0, FAST: 5.0, WRONG: 1.0}[config]

    monkeypatch.setattr(GemmBenchmark, "time_us", time_us)
    monkeypatch.setattr(tuner, "roles_to_tune", lambda *_: {UP: (1, 8), DOWN: (8,), UP_GRAD: (8,), DOWN_GRAD: (8,)})
    (tmp_path / file_name(LAYER.shape, GPU.name)).write_text(FOREIGN_TABLE)
    with pytest.raises(KeyboardInterrupt):
        tuner.tune([tuner.Table.open(LAYER, GPU, tmp_path)], DEVICE)
    assert list(find_table(LAYER.shape, GPU.name, tmp_path).measured) == ["up"]

    table = tuner.Table.open(LAYER, GPU, tmp_path)
    tuner.tune([table], DEVICE)
    assert len(timed) == 6 + 3 * 2  # Three entries were left, with two correct candidates each.
    assert table.gain() == pytest.approx(2)
    assert f"{WRONG} gives a wrong result" in caplog.text
    assert load_config_table(LAYER.shape, GPU, 4, tmp_path).lookup(DOWN_GRAD, 100, 16) == FAST
    assert [path.read_text() for path in tmp_path.iterdir() if path != table.path] == [FOREIGN_TABLE]


@pytest.mark.usefixtures("three_candidates")
@pytest.mark.parametrize(("fast_us", "winner"), [(99.0, HEURISTIC), (97.0, FAST)])
def test_the_heuristic_stays_unless_another_config_is_clearly_faster(fast_us, winner, tmp_path, monkeypatch):
    layer = Layer(LayerShape(0, 32, 32, "fp32"))
    monkeypatch.setattr(GemmBenchmark, "time_us", lambda _, config: fast_us if config == FAST else 100.0)
    monkeypatch.setattr(tuner, "roles_to_tune", lambda *_: {DENSE: (1,)})
    tuner.tune([tuner.Table.open(layer, GPU, tmp_path)], DEVICE)
    assert find_table(layer.shape, GPU.name, tmp_path).measured == {"dense": {1.0: winner}}


@pytest.mark.skipif(DEVICE.type != "cpu", reason="needs a machine with no GPU")
def test_there_is_nothing_to_tune_on_a_cpu(tmp_path, capsys):
    assert main(["tune", "--model", saved(tmp_path)]) == 2
    assert "nothing to tune on CPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_command_writes_a_table_that_the_next_run_finds(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tuner, "roles_to_tune", lambda shape, _: {UP: (8,)} if shape.num_experts else {DENSE: (8,)})
    monkeypatch.setattr(candidates, "CONFIGS", candidates.CONFIGS[:1])
    monkeypatch.setattr(candidates, "DENSE_ONLY_CONFIGS", [])
    monkeypatch.setattr(tuner, "WORKER_BYTES", 2**60)
    tiny(dtype=torch.bfloat16).config.save_pretrained(tmp_path / "model")
    assert main(["tune", "--model", str(tmp_path / "model")]) == 0
    assert re.search(r"E=4,N=48,.*: \d\.\d\dx the heuristic", capsys.readouterr().out)
    assert main(["doctor", "--json", "--model", str(tmp_path / "model")]) == 0
    assert json.loads(capsys.readouterr().out)["tables"]["experts"]["match"] == "exact"
