import threading
import time

from freqdg.cli import main
from freqdg.training import sweep
from tests.runs import arguments, assert_identical


def test_a_sweep_outlives_a_failed_job_and_skips_finished_ones(data, tmp_path, capfd, monkeypatch):
    variants = ["--variant", "learning_rate=1e30", "--variant", "rates.decoder=0.02"]
    command = ["sweep", *arguments(data, tmp_path / "sweep", "--seed", "3", *variants)]
    assert main(command) == 1
    out, err = capfd.readouterr()
    assert "missing" in out and "ffdi-learning_rate=1e30/Real_World/seed3" in err

    main(["train", *arguments(data, tmp_path / "alone", "--seed", "3", "--set", "rates.decoder=0.02")])
    assert_identical(tmp_path / "alone", tmp_path / "sweep/ffdi-rates.decoder=0.02/Real_World/seed3")

    launched = []
    monkeypatch.setattr(sweep, "_launch", lambda job, *_, **__: launched.append(job.name))
    main(command)
    assert launched == ["ffdi-learning_rate=1e30/Real_World/seed3"]


def test_each_gpu_runs_one_job_at_a_time(data, tmp_path, monkeypatch):
    busy, used, lock = set(), [], threading.Lock()

    def launch(job, folder, device, quiet):
        with lock:
            assert device not in busy
            busy.add(device), used.append(device)
        time.sleep(0.02)
        busy.remove(device)
        return 0

    monkeypatch.setattr(sweep, "_launch", launch)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert main(["sweep", "--data", str(data), "--out", str(tmp_path), "--methods", "erm", "ffdi"]) == 0
    assert len(used) == 3 * 3 * 2 and set(used) == {"cuda:0", "cuda:1"}
