import threading
import time

import torch

from freqdg.cli import main
from freqdg.training.worker import Worker
from tests.runs import arguments, assert_identical


def test_a_sweep_outlives_a_failed_job_and_skips_finished_ones(data, tmp_path, capfd, monkeypatch):
    # One worker trains the last three in turn: with its decoded images, and then at another size.
    settings = ["learning_rate=1e30", "noise=false", "rates.decoder=0.02", "image_size=16"]
    variants = [word for setting in settings for word in ("--variant", setting)]
    command = ["sweep", *arguments(data, tmp_path / "sweep", "--seed", "3", *variants)]
    assert main(command) == 1
    out, err = capfd.readouterr()
    assert "missing" in out and "ffdi-learning_rate=1e30/Real_World/seed3" in err and "lower learning_rate" in err

    for setting in settings[2:]:
        main(["train", *arguments(data, tmp_path / setting, "--seed", "3", "--set", setting)])
        assert_identical(tmp_path / setting, tmp_path / f"sweep/ffdi-{setting}/Real_World/seed3")

    launched = []
    monkeypatch.setattr(Worker, "train", lambda _, folder: launched.append(folder))
    main(command)
    assert launched == [tmp_path / "sweep/ffdi-learning_rate=1e30/Real_World/seed3"]


def test_a_quiet_worker_writes_to_the_runs_own_log(tmp_path, capfd):
    (tmp_path / "recipe.toml").write_text("stepz = 1")
    assert not Worker("cpu", 1, quiet=True).train(tmp_path)
    assert "unknown key 'stepz'" in (tmp_path / "log.txt").read_text() and capfd.readouterr() == ("", "")


def test_each_worker_runs_one_job_at_a_time_on_its_share_of_the_machine(data, tmp_path, monkeypatch):
    busy, used, lock = set(), [], threading.Lock()

    def train(worker, folder):
        with lock:
            assert worker not in busy
            busy.add(worker), used.append(worker)
        time.sleep(0.02)
        busy.remove(worker)
        return True

    monkeypatch.setattr(Worker, "train", train)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    assert main(["sweep", "--data", str(data), "--out", str(tmp_path), "--methods", "erm", "ffdi", "--jobs", "2"]) == 0
    assert len(used) == 3 * 3 * 2
    assert sorted((w.device, w.threads) for w in set(used)) == [("cuda:0", 3)] * 2 + [("cuda:1", 3)] * 2


def test_a_sweep_needs_at_least_one_job(data, tmp_path, capsys):
    assert main(["sweep", "--data", str(data), "--out", str(tmp_path), "--jobs", "0"]) == 1
    assert "--jobs is 0" in capsys.readouterr().err
