"""Run folders as released versions wrote them, stopped after step 3 of 6.

`stored/` has each one's text and its tensors' names and shapes. It also has the `losses` and the `result.json` that the
same version went on to give, from those tensors' stand-ins.
"""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import freqdg
from freqdg.analysis.run import run_figures
from freqdg.cli import main
from tests.runs import losses, result
from tests.training.stored_tensors import stand_in


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.stem)
def stored(request, tmp_path):
    stored = json.loads(request.param.read_text())
    for name, content in stored.items():
        if name.endswith(".safetensors"):
            tensors = {key: stand_in(key, *layout) for key, layout in content["tensors"].items()}
            safetensors.torch.save_file(tensors, tmp_path / name, content["metadata"])
        elif name in ("config.json", "metrics.jsonl"):
            (tmp_path / name).write_text(content)
    return stored


def drawn(folder, data):
    return {name for name, _ in run_figures(folder, str(data), 2, torch.device("cpu"))}


def test_a_stopped_run_goes_on_as_its_own_version_would(stored, data, tmp_path, capsys):
    assert main(["train", "--data", str(data), "--out", str(tmp_path), *stored["flags"]]) == 0
    assert "Resuming after step 3" in capsys.readouterr().out
    assert losses(tmp_path) == pytest.approx(stored["losses"], rel=1e-5)
    for key in ("selected_step", "validation_accuracy", "target_accuracy", "target_confusion"):
        assert result(tmp_path)[key] == json.loads(stored["result.json"])[key]
    assert drawn(tmp_path, data) & {"reconstructions", "spectra"}


def test_a_finished_run_loads_reports_and_is_drawn_and_stays_as_it_is(stored, data, tmp_path, capsys):
    (tmp_path / "result.json").write_text(stored["result.json"])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    written, loaded = safetensors.torch.load_file(tmp_path / "model.safetensors"), freqdg.load_model(tmp_path)
    assert all(torch.equal(loaded.state_dict()[key], value) for key, value in written.items())
    for command in (
        ["report", str(tmp_path)],
        ["train", "--data", str(data), "--out", str(tmp_path), *stored["flags"]],
    ):
        assert main(command) == 0 and f"{result(tmp_path)['target_accuracy']:.1f}" in capsys.readouterr().out
    assert main(["eval", str(tmp_path), "--data", str(data)]) == 0 and "no record" in capsys.readouterr().err
    assert "confusion" in (figures := drawn(tmp_path, data)) and figures & {"reconstructions", "spectra"}
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_sweep_of_that_version_reports_the_run_that_it_never_started(stored, tmp_path, capsys):
    planned = json.loads(stored["config.json"])
    planned["config"]["seed"], version = 1, planned.pop("format_version")
    (tmp_path / "sweep.json").write_text(json.dumps({"format_version": version, "runs": {"later": planned}}))
    (tmp_path / "result.json").write_text(stored["result.json"])
    assert main(["report", str(tmp_path)]) == 0 and "(1 of 2)" in capsys.readouterr().out
