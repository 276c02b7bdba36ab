"""Reading gate files, which needs no lm-evaluation-harness."""

from trainer_ext.evaluation.gate import GATES, gate_files, read_gate


def test_the_shipped_gates_are_read():
    gates = {path.stem: read_gate(path) for path in GATES.glob("*.yaml")}
    assert all(metric.value > 0 for each in gates.values() for task in each.tasks for metric in task.metrics)
    assert [read_gate(path) for path in gate_files(None, "hopper")] == [gates["qwen3-235b-fp8"]]


def test_the_vlm_backend_applies_the_chat_template_as_in_vllm(tmp_path):
    path = tmp_path / "gate.yaml"
    text = "model_name: m\ntasks: [{name: t, metrics: [{name: acc, value: 1}]}]\n"
    for extra, applied in (
        ("", False),
        ("backend: vllm-vlm", True),
        ("backend: vllm-vlm\napply_chat_template: false", False),
    ):
        path.write_text(text + extra)
        assert read_gate(path).apply_chat_template is applied
