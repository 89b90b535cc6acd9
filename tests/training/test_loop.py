import errno
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch

from freqdg.cli import main
from freqdg.ops.native import spectral_filter
from freqdg.training.run_folder import read_tensors
from freqdg.training.stepper import Stepper
from freqdg.training.world import join_world
from tests.datasets import write_image
from tests.runs import arguments, assert_identical, interrupt_at, losses, metrics, result

OPS = {
    "erm": ["convolution"],
    "fact": ["amplitude_mix"],
    "groupdro": ["convolution"],
    "ffdi": ["bilinear_classify", "convolution", "frequency_noise", "spectral_filter"],
    "famlp": ["adaptive_filter", "amplitude_mix"],
}

# Dies without warning just before the n-th file is moved into place, with that file half written.
KILLED = """
import os, pathlib, signal, sys
from freqdg.cli import main
left, replace = int(sys.argv[1]), pathlib.Path.replace
def replace_or_die(source, target):
    global left
    if (left := left - 1) == 0:
        os.truncate(source, source.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(source, target)
pathlib.Path.replace = replace_or_die
main(sys.argv[2:])
"""


def train(*args, **options):
    return main(["train", *arguments(*args, **options)])


@pytest.mark.parametrize("method", OPS)
def test_each_method_learns_through_the_kernels(data, tmp_path, method):
    assert train(data, tmp_path, method=method, steps=60) == 0
    record = result(tmp_path)
    assert record["target_accuracy"] > 80 and record["target_images"] == 30 and record["format_version"] == 2
    assert record["backends"] == dict.fromkeys(OPS[method], "native")
    scores = [(row["validation_accuracy"], row["step"]) for row in metrics(tmp_path) if "validation_accuracy" in row]
    assert (record["validation_accuracy"], record["selected_step"]) == max(scores)


@pytest.mark.parametrize("method", ["ffdi", "famlp"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_losses_agree_with_the_reference_back_end(data, tmp_path, kernels_win, monkeypatch, method, device):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # which turns a last digit into a fourth
    flags = "--device", device, "--set", "learning_rate=0.001"  # at a rate that overshoots, rounding errors explode
    for backend in ("auto", "reference"):
        assert train(data, tmp_path / backend, "--backend", backend, *flags, method=method, steps=4) == 0
        assert ("reference" in result(tmp_path / backend)["backends"].values()) == (backend == "reference")
    assert losses(tmp_path / "auto") == pytest.approx(
        losses(tmp_path / "reference"), rel=1e-4 if device == "cpu" else 1e-3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["ffdi", "famlp"])
@pytest.mark.parametrize(
    "settings", [["precision=bfloat16"], ["precision=float16"], ["precision=bfloat16", "compile=true"]]
)
def test_mixed_precision_and_captured_steps_learn_on_the_gpu(data, tmp_path, method, settings):
    assert train(data, tmp_path, "--device", "cuda", "--set", *settings, method=method, steps=60) == 0
    assert result(tmp_path)["target_accuracy"] > 80


@pytest.mark.parametrize("method", ["ffdi", "groupdro"])
def test_a_compiled_run_is_one_graph_with_the_same_losses(data, tmp_path, monkeypatch, method):
    """Inductor would take two minutes here. The modules' tests put the ops through it."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    torch._dynamo.reset()
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for compiled in ("true", "false"):
        flags = "--set", f"compile={compiled}", "learning_rate=0.001"
        assert train(data, tmp_path / compiled, *flags, method=method, steps=4) == 0
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1
    assert losses(tmp_path / "true") == pytest.approx(losses(tmp_path / "false"), rel=1e-4)
    assert result(tmp_path / "true")["backends"] == dict.fromkeys(OPS[method], "native")


def test_a_run_tells_its_speed_and_each_source_in_plain_lines_and_drops_its_resume_state(data, tmp_path, capsys):
    assert train(data, tmp_path) == 0
    record, (out, err) = result(tmp_path), capsys.readouterr()
    assert 8 * 12 / record["seconds"] / 2 < record["images_per_second"] < 1e5 and 100 < record["peak_memory_mib"] < 1e5
    assert list(record["sources"]) == ["Art", "sketch"]
    assert sum(record["sources"].values()) / 2 == pytest.approx(record["validation_accuracy"])
    assert "validation_accuracy/Art" in metrics(tmp_path)[-1]
    assert "step 8 of 12: loss " in out and "images a second" in out and "\r" not in out + err
    assert not (tmp_path / "state.safetensors").exists()
    assert {name.split(".")[1] for name in read_tensors(tmp_path / "parts.safetensors")[0]} == {"decoders"}


def test_the_last_weights_are_scored_beside_the_selected_ones(data, tmp_path, monkeypatch, capsys):
    real = Stepper.step

    def step_then_forget(self, i, batch):
        found = real(self, i, batch)
        if i == 29:
            torch.nn.init.zeros_(self.model.head.weight)
        return found

    monkeypatch.setattr(Stepper, "step", step_then_forget)
    assert train(data, tmp_path, method="erm", steps=30) == 0
    score = result(tmp_path)["targets"]["Real_World"]
    assert score["accuracy"] > 80 and score["last_accuracy"] == pytest.approx(100 / 3)
    capsys.readouterr()
    assert main(["report", str(tmp_path), "--last"]) == 0 and "33.3" in capsys.readouterr().out


def test_the_target_steers_nothing(data, tmp_path):
    other = shutil.copytree(data, tmp_path / "other")
    for path in (other / "Real_World").rglob("*.png"):
        write_image(path, label=0)
    train(data, tmp_path / "a"), train(other, tmp_path / "b")
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()
    assert result(tmp_path / "b")["target_accuracy"] == pytest.approx(100 / 3)


def test_a_run_trains_right_past_a_wrong_kernel(data, tmp_path, probed, monkeypatch):
    flags = "--set", "learning_rate=0.001"
    train(data, tmp_path / "right", "--backend", "reference", *flags, method="famlp", steps=4)
    real = spectral_filter.backward
    monkeypatch.setattr(spectral_filter, "backward", lambda *args: [None if g is None else -g for g in real(*args)])
    with pytest.warns(RuntimeWarning, match="adaptive_filter.*the native kernel is wrong"):
        assert train(data, tmp_path / "run", *flags, method="famlp", steps=4) == 0
    assert result(tmp_path / "run")["backends"] == dict.fromkeys(OPS["famlp"], "native") | {
        "adaptive_filter": "reference"
    }
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "right"), rel=1e-4)


def test_a_run_resumes_with_its_choices_where_the_clock_says_otherwise(data, tmp_path, probed, monkeypatch):
    train(data, tmp_path / "whole")
    with monkeypatch.context() as patch:
        interrupt_at(patch, 6)
        train(data, tmp_path / "resumed")
    probed.restart(keep_disk=False)
    probed.costs["native"] = lambda batch: 9
    train(data, tmp_path / "resumed"), train(data, tmp_path / "new")
    assert_identical(tmp_path / "whole", tmp_path / "resumed")
    assert [set(result(tmp_path / run)["backends"].values()) for run in ("resumed", "new")] == [
        {"native"},
        {"reference"},
    ]


def test_a_back_end_that_cannot_serve_the_run_leaves_no_folder(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(spectral_filter, "declines", lambda *_: "it is on strike", raising=False)
    assert train(data, tmp_path / "run", "--backend", "native") == 1
    assert "it is on strike" in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("fails", [False, True])
def test_only_a_process_that_has_not_failed_waits_for_the_others_to_shut_down(monkeypatch, fails):
    calls = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for name in ("init_process_group", "get_rank", "get_world_size", "destroy_process_group"):
        monkeypatch.setattr(torch.distributed, name, lambda *_, name=name: calls.append(name))
    with suppress(OSError), join_world(torch.device("cpu")):
        if fails:
            raise OSError
    assert "init_process_group" in calls and ("destroy_process_group" in calls) != fails


@pytest.mark.parametrize(("method", "precision"), [("famlp", "bfloat16"), ("ffdi", "float16")])
def test_an_interrupted_run_resumes_to_the_same_bits(data, tmp_path, monkeypatch, method, precision):
    settings = ("--batch-size", "2", "--set", f"precision={precision}")  # a CPU may lack half-precision products
    train(data, tmp_path / "whole", *settings, method=method)
    with monkeypatch.context() as patch:
        interrupt_at(patch, 6)
        assert train(data, tmp_path / "resumed", *settings, method=method) == 130
    assert read_tensors(tmp_path / "resumed/state.safetensors")[1]["step"] == 4
    train(data, tmp_path / "resumed", *settings, method=method)
    assert_identical(tmp_path / "whole", tmp_path / "resumed")


def test_a_run_killed_while_saving_resumes_to_the_same_bits(data, tmp_path):
    train(data, tmp_path / "whole")
    for saves in (5, 5):  # the first state, after its model; then a later file
        killed = subprocess.run(
            [sys.executable, "-P", "-c", KILLED, str(saves), "train", *arguments(data, tmp_path / "killed")]
        )
        assert killed.returncode == -signal.SIGKILL
    train(data, tmp_path / "killed")
    assert_identical(tmp_path / "whole", tmp_path / "killed")


def test_another_configuration_or_changed_data_never_overwrites_a_run(data, tmp_path, capsys):
    run, moved = tmp_path / "run", shutil.copytree(data, tmp_path / "moved")
    train(data, run)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert train(moved, run) == 0
    assert train(data, run, "--seed", "1") == 1
    assert "seed was 0, now 1" in capsys.readouterr().err
    (moved / "Art/dog/0.png").unlink()
    assert train(moved, run) == 1
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_a_full_disk_keeps_the_last_checkpoint(data, tmp_path, monkeypatch, capsys):
    real = os.fsync

    def fsync(descriptor):
        if (tmp_path / "state.safetensors").exists() and (tmp_path / ".state.safetensors.partial").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert train(data, tmp_path) == 1
    assert "No space left on device" in capsys.readouterr().err and not list(tmp_path.glob("*.partial"))
    assert read_tensors(tmp_path / "state.safetensors")[1]["step"] == 4
    assert train(data, tmp_path) == 0 and len(losses(tmp_path)) == 12


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(data, tmp_path, monkeypatch, capsys):
    real = Stepper.step
    monkeypatch.setattr(
        Stepper, "step", lambda self, i, b: real(self, i, b._replace(images=b.images * (torch.nan if i == 5 else 1)))
    )
    assert train(data, tmp_path) == 1
    assert "the loss is nan at step 6. The checkpoint of step 4 is kept" in capsys.readouterr().err
    assert all(x.isfinite().all() for x in read_tensors(tmp_path / "state.safetensors")[0].values())


def test_unreadable_images_stop_the_run_unless_it_may_leave_them_out(data, tmp_path, capsys):
    broken = shutil.copytree(data, tmp_path / "broken")
    (broken / "Real_World/dog/3.png").write_text("<html>")
    assert train(broken, tmp_path / "run") == 1
    assert "Real_World/dog/3.png" in capsys.readouterr().err
    assert train(broken, tmp_path / "run", "--set", "skip_unreadable=true") == 0
    assert (result(tmp_path / "run")["target_images"], len(result(tmp_path / "run")["left_out"])) == (29, 1)


def test_metrics_reach_tensorboard(data, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(data, tmp_path)
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in scalars] == pytest.approx(losses(tmp_path))


def torchrun(script, *flags):
    command = [sys.executable, "-P", "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={20000 + os.getpid() % 10000}", Path(__file__).with_name(script), *map(str, flags)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)


def test_two_processes_take_unused_heads_frozen_bodies_and_a_whole_batchs_statistics(data, tmp_path):
    done = torchrun("replicas.py", data, tmp_path)
    assert done.returncode == 0, done.stderr
    for name in ("convnext", "mobilenet", "head-first", "groupdro"):
        assert len({(tmp_path / f"{name}-rank{rank}").read_text() for rank in range(2)}) == 1
        assert result(tmp_path / name)["environment"]["processes"] == 2
    assert losses(tmp_path / "groupdro") == pytest.approx(losses(tmp_path / "groupdro-alone"), rel=1e-4)


def test_two_processes_keep_one_model_and_resume_to_the_same_bits(data, tmp_path):
    def launch(out, stop):
        return torchrun("replica.py", stop, "train", *arguments(data, tmp_path / out, steps=24))

    whole = launch("whole", 99)
    assert whole.returncode == 0, whole.stderr
    (first_weights, first_batch), (second_weights, second_batch) = (
        (tmp_path / f"rank{rank}").read_text().split() for rank in range(2)
    )
    assert first_weights == second_weights and first_batch != second_batch
    record = result(tmp_path / "whole")
    assert (record["environment"]["processes"], sum(map(sum, record["target_confusion"]))) == (2, 30)
    assert record["target_accuracy"] > 80
    assert launch("resumed", 12).returncode != 0 and "Resuming after step 8" in launch("resumed", 99).stdout
    assert_identical(tmp_path / "whole", tmp_path / "resumed")
