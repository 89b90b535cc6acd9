"""`freqdg eval` and `freqdg predict`."""

import csv
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from freqdg.analysis.text import inert, text_table
from freqdg.cli.datasets import open_named
from freqdg.data.images import try_decode
from freqdg.data.names import find_name, listing, name_key
from freqdg.data.scan import scan
from freqdg.data.store import ImageStore
from freqdg.errors import UserError, printable
from freqdg.training.device import choose_device
from freqdg.training.inference import EVALUATION_BATCH, classify, load_for_scoring
from freqdg.training.seen import read_marks, were_seen

_HEADINGS = {
    "accuracy": "accuracy",
    "images": "images",
    "trained_on": "trained on",
    "unseen_accuracy": "accuracy on the rest",
}


def _percent(correct: np.ndarray) -> float | None:
    return 100 * int(correct.sum()) / len(correct) if len(correct) else None


def _table(scores: dict[str, dict[str, Any]]) -> str:
    def shown(value: Any) -> str:
        return "–" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)

    keys = list(_HEADINGS)[: 4 if any(score["trained_on"] for score in scores.values()) else 2]
    rows = [[name, *(shown(score[key]) for key in keys)] for name, score in scores.items()]
    return text_table(["domain", *map(_HEADINGS.__getitem__, keys)], rows).rstrip()


def eval(args: Namespace) -> int:
    device = choose_device(args.device)
    model, catalog = load_for_scoring(args.run, device), open_named(args.data, args)
    indices = np.arange(len(catalog))
    if args.target:
        indices = indices[catalog.domain == find_name(args.target, catalog.domains, "domain")]
    known = {name_key(name): index for index, name in enumerate(model.classes)}
    if unknown := [
        catalog.classes[i] for i in np.unique(catalog.label[indices]) if name_key(catalog.classes[i]) not in known
    ]:
        raise UserError(f"the model knows the classes {', '.join(model.classes)}, but not:{listing(unknown)}")
    store = ImageStore(catalog, indices, model.preprocess.size, device)
    if not args.skip_unreadable:
        store.require_readable("Repair or remove them, or leave them out with --skip-unreadable:")
    for problem in store.unreadable.values():
        print(printable(f"Left out {problem}"), file=sys.stderr)
    if (marks := read_marks(args.run)) is None:
        print("There is no record of the images that this model trained on, so none is marked", file=sys.stderr)
    indices = np.setdiff1d(indices, list(store.unreadable))
    truth = np.array([known.get(name_key(name), -1) for name in catalog.classes])[catalog.label]
    scores = {}
    for domain in np.unique(catalog.domain[indices]):
        members = indices[catalog.domain[indices] == domain]
        correct = classify(model, model.preprocess, store, members) == truth[members]
        seen = None if marks is None else were_seen(marks, store, members)
        scores[catalog.domains[domain]] = {
            "accuracy": _percent(correct),
            "images": len(members),
            "trained_on": None if seen is None else int(seen.sum()),
            "unseen_accuracy": None if seen is None else _percent(correct[~seen]),
        }
    print(json.dumps({"domains": scores}, indent=2) if args.json else _table(scores))
    return 0


def _files(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        inside = [path / name for name in scan(path).tree.all_images()] if path.is_dir() else [path]
        if not inside:
            raise UserError(f"{path} holds no images")
        yield from inside


def _predictions(model: Any, paths: list[Path], top: int, device: torch.device) -> Iterator[tuple[Path, Any]]:
    """Each image's likeliest (class, probability) pairs, or what is wrong with it."""
    for start in range(0, len(paths), EVALUATION_BATCH):
        decoded = [(path, try_decode(path, model.preprocess.size)) for path in paths[start : start + EVALUATION_BATCH]]
        yield from ((path, problem) for path, problem in decoded if isinstance(problem, str))
        if readable := [(path, pixels) for path, pixels in decoded if not isinstance(pixels, str)]:
            with torch.no_grad():
                images = torch.from_numpy(np.stack([pixels for _, pixels in readable])).to(device) / 255
                chances, labels = model(model.preprocess.normalise(images)).softmax(1).topk(top)
            for (path, _), row, numbers in zip(readable, chances.tolist(), labels.tolist(), strict=True):
                yield path, [(model.classes[number], chance) for number, chance in zip(numbers, row, strict=True)]


def predict(args: Namespace) -> int:
    if args.top < 1:
        raise UserError(f"--top is {args.top}; it must be 1 or more")
    device = choose_device(args.device)
    model, paths = load_for_scoring(args.run, device), list(_files(args.images))
    top, writer, failed = min(args.top, len(model.classes)), csv.writer(sys.stdout, lineterminator="\n"), False
    if args.csv:
        ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
        writer.writerow(["path", *(name + rank for rank in ranks for name in ("class", "probability"))])
    for path, found in _predictions(model, paths, top, device):
        if isinstance(found, str):
            print(printable(f"freqdg predict: {path}: {found}"), file=sys.stderr)
            failed = True
        elif args.json:
            pairs = [{"class": name, "probability": chance} for name, chance in found]
            print(json.dumps({"path": str(path), **pairs[0]} | ({"top": pairs} if args.top > 1 else {})))
        elif args.csv:
            writer.writerow([inert(str(path)), *(x for name, chance in found for x in (inert(name), f"{chance:.6g}"))])
        else:
            print(
                "\t".join(map(printable, [str(path), *(x for name, chance in found for x in (name, f"{chance:.3f}"))]))
            )
    return int(failed)
