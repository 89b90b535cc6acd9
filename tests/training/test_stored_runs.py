"""Run folders as released versions wrote them. `stored/` has each one's text, and its tensors' names and shapes."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import freqdg
from freqdg.cli import main
from tests.runs import arguments, metrics, result


@pytest.mark.parametrize("stored", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.stem)
def test_a_stored_run_loads_reports_and_resumes(stored, data, tmp_path, capsys):
    for name, content in json.loads(stored.read_text()).items():
        if isinstance(content, str):
            (tmp_path / name).write_text(content)
            continue
        layouts = content["tensors"].items()
        tensors = {key: (torch.rand(shape) / 100).to(getattr(torch, dtype)) for key, (dtype, *shape) in layouts}
        safetensors.torch.save_file(tensors, tmp_path / name, content["metadata"])
    written, loaded = safetensors.torch.load_file(tmp_path / "model.safetensors"), freqdg.load_model(tmp_path)
    assert all(torch.equal(loaded.state_dict()[key], value) for key, value in written.items())

    finished, rows = result(tmp_path), metrics(tmp_path)
    assert main(["report", str(tmp_path)]) == 0
    assert f"{finished['target_accuracy']:.1f}" in capsys.readouterr().out

    (tmp_path / "result.json").unlink()
    method, upgrade = stored.stem.rpartition("-")[2], ("--set", "both_views=false")  # as the changelog says
    assert main(["train", *arguments(data, tmp_path, *upgrade, method=method, steps=3)]) == 0
    assert "Resuming after step 3" in capsys.readouterr().out
    assert metrics(tmp_path) == rows and result(tmp_path)["selected_step"] == finished["selected_step"]
