import json
import math
import statistics
import tomllib

import pytest

from freqdg.analysis.report import build_tables
from freqdg.cli import main
from freqdg.training.run_folder import write_record
from freqdg.training.search import Range
from freqdg.training.worker import Worker


@pytest.fixture
def sweep(data, tmp_path, monkeypatch):
    """In place of training: validation likes a high rate without Art and a low one with it, and targets disagree."""
    trained = {}

    def train(_, folder):
        config = trained[folder.relative_to(tmp_path).as_posix()] = tomllib.loads((folder / "recipe.toml").read_text())
        score = 50 + math.log10(config["learning_rate"]) * (1 if config["target"] == "Art" else -1)
        write_record(
            folder / "result.json",
            {"validation_accuracy": score, "targets": {config["target"]: {"accuracy": 100 - score}}},
        )
        planned = json.loads((tmp_path / "sweep.json").read_text())["runs"][folder.relative_to(tmp_path).as_posix()]
        write_record(folder / "config.json", planned)
        return True

    monkeypatch.setattr(Worker, "train", train)

    def run(*flags):
        trained.clear()
        return (
            None
            if main(["sweep", "--data", str(data), "--backbone", "digits_cnn", "--out", str(tmp_path), *flags])
            else dict(trained)
        )

    return run


def test_each_target_and_seed_takes_the_trial_with_the_best_source_validation(sweep, tmp_path, capsys):
    flags = "--method", "erm", "--targets", "Art", "sketch", "--seeds", "0", "1"
    flags += "--search", "learning_rate=log(1e-5,1)", "optimizer=[sgd,adamw]"
    runs = sweep(*flags, "--trials", "5")
    assert len(runs) == 20 and runs["erm-search/Art/seed0/trial0"]["learning_rate"] == 0.01
    assert "picked on source validation" in capsys.readouterr().out

    def best(target, seed, choose):
        return choose(run["learning_rate"] for name, run in runs.items() if f"{target}/seed{seed}" in name)

    for root in (tmp_path, tmp_path / "erm-search"):
        (table,) = build_tables([root])
        ((label, (art, sketch, _)),) = table.rows.items()
        assert label == "erm learning_rate=log(1e-05,1) optimizer=[sgd,adamw]"
        assert art.values == pytest.approx([50 - math.log10(best("Art", seed, max)) for seed in (0, 1)])
        assert sketch.values == pytest.approx([50 + math.log10(best("sketch", seed, min)) for seed in (0, 1)])
        assert table.picks[0][1:4] == ["Art", "0", "5 of 5"] and f"rate={best('Art', 0, max)} " in table.picks[0][4]
    assert {name.rpartition("/")[2] for name in sweep(*flags, "--trials", "6")} == {"trial5"}


def test_a_method_without_the_setting_runs_once_and_whole_numbers_stay_whole(sweep, tmp_path):
    runs = sweep(
        "--methods",
        "erm",
        "ffdi",
        "--target",
        "Art",
        "--seed",
        "0",
        "--search",
        "radius_at=uniform(20,2000)",
        "--trials",
        "3",
    )
    assert list(runs) == ["erm/Art/seed0", *(f"ffdi-search/Art/seed0/trial{trial}" for trial in range(3))]
    assert list(build_tables([tmp_path])[0].rows) == ["erm", "ffdi radius_at=uniform(20,2000)"]
    assert json.loads((tmp_path / "sweep.json").read_text())["runs"]["erm/Art/seed0"]["search"] is None


def test_a_search_keeps_a_seed_that_draws_nothing_new_and_a_row_for_each_start(sweep, tmp_path):
    sweep(
        "--method",
        "erm",
        "--target",
        "Art",
        "--search",
        "flip=[false]",
        "learning_rate=[0.01]",
        "--variant",
        "flip=false",
        "--variant",
        "flip=true",
    )
    assert [len(cells[0].values) for cells in build_tables([tmp_path])[0].rows.values()] == [3, 3]


@pytest.mark.parametrize(("rule", "median"), [("log(1,100)", 10), ("uniform(1,100)", 50), ("[1, 10, 100]", 10)])
def test_draws_fill_their_range(rule, median):
    values = [Range.parse(f"x={rule}").draw(0, trial, whole=False) for trial in range(2000)]
    assert (
        statistics.median(values) == pytest.approx(median, rel=0.15) and 1 <= min(values) < 2 < 95 < max(values) <= 100
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--search", "learning_rate=0.1"], "write KEY=uniform"),
        (["--search", "learning_rate=log(0,1)"], "above 0"),
        (["--search", "learning_rate=uniform(2,1)"], "the lower first"),
        (["--search", "learnig_rate=[1,2]"], "is it 'learning_rate'"),
        (["--search", "jitter=uniform(1,2)"], "jitter is 1"),
        (["--search", "seed=[1,2]"], "a search cannot change seed"),
        (["--trials", "3"], "--trials needs --search"),
    ],
)
def test_a_faulty_search_is_refused_before_any_run(sweep, tmp_path, capsys, flags, message):
    assert sweep(*flags) is None and message in capsys.readouterr().err and not list(tmp_path.iterdir())
