"""`freqdg eval` and `freqdg predict`."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from freqdg.analysis.text import text_table
from freqdg.cli.datasets import open_named
from freqdg.data.images import try_decode
from freqdg.data.names import find_name, listing, name_key
from freqdg.data.scan import scan
from freqdg.data.store import ImageStore
from freqdg.errors import UserError, printable
from freqdg.training.hardware import choose_device
from freqdg.training.inference import EVALUATION_BATCH, classify, load_model


def eval(args: Namespace) -> int:
    device = choose_device(args.device)
    model, catalog = load_model(args.run, device), open_named(args.data, args)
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
    indices = np.setdiff1d(indices, list(store.unreadable))
    truth = np.array([known.get(name_key(name), -1) for name in catalog.classes])[catalog.label]
    scores = {}
    for domain in np.unique(catalog.domain[indices]):
        members = indices[catalog.domain[indices] == domain]
        correct = int((classify(model, model.preprocess, store, members) == truth[members]).sum())
        scores[catalog.domains[domain]] = {"accuracy": 100 * correct / len(members), "images": len(members)}
    rows = [[name, f"{score['accuracy']:.1f}", str(score["images"])] for name, score in scores.items()]
    print(
        json.dumps({"domains": scores}, indent=2)
        if args.json
        else text_table(["domain", "accuracy", "images"], rows).rstrip()
    )
    return 0


def _files(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        inside = [path / name for name in scan(path).tree.all_images()] if path.is_dir() else [path]
        if not inside:
            raise UserError(f"{path} holds no images")
        yield from inside


def predict(args: Namespace) -> int:
    device = choose_device(args.device)
    model, paths = load_model(args.run, device), list(_files(args.images))
    failed = False
    for start in range(0, len(paths), EVALUATION_BATCH):
        readable = []
        for path in paths[start : start + EVALUATION_BATCH]:
            if isinstance(pixels := try_decode(path, model.preprocess.size), str):
                print(printable(f"freqdg predict: {path}: {pixels}"), file=sys.stderr)
                failed = True
            else:
                readable.append((path, torch.from_numpy(pixels)))
        if not readable:
            continue
        with torch.no_grad():
            images = torch.stack([pixels for _, pixels in readable]).to(device) / 255
            chances, labels = model(model.preprocess.normalise(images)).softmax(1).max(1)
        for (path, _), chance, label in zip(readable, chances.tolist(), labels.tolist(), strict=True):
            record = {"path": str(path), "class": model.classes[label], "probability": chance}
            cells = map(printable, (str(path), model.classes[label], f"{chance:.3f}"))
            print(json.dumps(record) if args.json else "\t".join(cells))
    return int(failed)
