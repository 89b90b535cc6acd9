import csv
import io

import pytest

from freqdg.analysis.render import render
from freqdg.analysis.report import build_tables
from freqdg.errors import UserError
from freqdg.training.run_folder import write_record

DOMAINS = ["R&D_50%", "=a|b"]


def write_run(folder, method, target, seed, accuracy, **settings):
    folder.mkdir(parents=True)
    config = {
        "data": "/x/set",
        "method": method,
        "backbone": "net",
        "target": DOMAINS[target],
        "seed": seed,
    }
    write_record(
        folder / "config.json",
        {"config": config | settings, "data": {"fingerprint": "f", "domains": DOMAINS}},
    )
    if accuracy is not None:
        write_record(
            folder / "result.json", {"targets": {DOMAINS[target]: {"accuracy": accuracy}}, "validation_accuracy": 1}
        )


@pytest.fixture
def tables(tmp_path):
    runs = [
        ("erm", 0, 0, 60),
        ("erm", 0, 1, 70),
        ("erm", 1, 0, 80),
        ("erm", 1, 1, 82),
        ("famlp", 0, 0, 90),
        ("famlp", 0, 1, None),
    ]
    for number, run in enumerate(runs):
        write_run(tmp_path / str(number), *run)
    write_run(tmp_path / "ablation", "famlp", 1, 0, 50, lre=False)
    return build_tables([tmp_path, tmp_path / "0"])


def test_markdown_has_means_deviations_and_missing_cells(tables):
    assert render(tables, "markdown").splitlines() == [
        r"| set | R\&D\_50% | =a\|b | mean |",
        "| --- | ---: | ---: | ---: |",
        "| erm | 65.0 ± 7.1 | 81.0 ± 1.4 | 73.0 ± 4.2 |",
        "| famlp lre=false | missing | 50.0 | missing |",
        "| famlp lre=true | 90.0 (1 of 2) | missing | missing |",
    ]


def test_names_are_escaped_for_latex_and_csv(tables):
    assert r"set & R\&D\_50\% & =a\textbar{}b & mean \\" in render(tables, "latex")
    rows = list(csv.reader(io.StringIO(render(tables, "csv"))))
    assert rows[2] == ["set", "erm", "'=a|b", "81", "1.4142", "2", "2"]
    assert rows[4] == ["set", "famlp lre=false", "R&D_50%", "", "", "0", "1"]


def test_latex_has_booktabs_rules_and_each_columns_best_in_bold(tables):
    lines = render(tables, "latex").splitlines()
    assert (lines[1], lines[3], lines[-2]) == (r"\toprule", r"\midrule", r"\bottomrule")
    assert lines[4] == r"erm & 65.0 $\pm$ 7.1 & \textbf{81.0} $\pm$ 1.4 & 73.0 $\pm$ 4.2 \\"
    assert lines[6] == r"famlp lre=true & \textbf{90.0} (1 of 2) & missing & missing \\"


def test_the_order_of_the_rates_drops_no_run(tmp_path):
    write_run(tmp_path / "a", "ffdi", 0, 0, 60, rates={"decoder": 0.1, "auxiliary": 0.2})
    write_run(tmp_path / "b", "ffdi", 0, 1, 70, rates={"auxiliary": 0.2, "decoder": 0.1})
    assert [cells[0].values for cells in build_tables([tmp_path])[0].rows.values()] == [(60, 70)]


def test_two_results_for_one_run_are_not_averaged_as_seeds(tmp_path):
    write_run(tmp_path / "a", "erm", 0, 0, 60), write_run(tmp_path / "b", "erm", 0, 0, 61)
    with pytest.raises(UserError, match="same run with different results"):
        build_tables([tmp_path])
