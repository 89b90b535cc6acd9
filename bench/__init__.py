"""freqdg's benchmarks. `python -m bench --help` lists them."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "bench" / "results"
