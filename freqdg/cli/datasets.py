"""`freqdg data`."""

import json
from argparse import Namespace

from freqdg.analysis.text import text_table
from freqdg.data import Catalog, Split, open_dataset
from freqdg.data.names import listing
from freqdg.errors import printable


def _splits(catalog: Catalog, domain: int) -> dict[str, int]:
    flags = catalog.split[catalog.domain == domain]
    return {str(split.name).lower(): count for split in Split if (count := int((flags & split != 0).sum()))}


def open_named(path: str, args: Namespace) -> Catalog:
    return open_dataset(path, args.layout or "auto", args.lists or (), dict(args.columns or ()))


def data(args: Namespace) -> int:
    catalog = open_named(args.path, args)
    counts = catalog.counts()
    splits = {name: _splits(catalog, index) for index, name in enumerate(catalog.domains)}
    if args.json:
        found = {"layout": catalog.layout, "classes": catalog.classes, "domains": counts, "splits": splits}
        print(json.dumps({**found, "ignored": catalog.ignored}, indent=2))
        return 0
    rows = [[name, *(str(domain.get(name, "-")) for domain in counts.values())] for name in catalog.classes]
    rows.append(["(all)", *(str(sum(domain.values())) for domain in counts.values())])
    for split in ("train", "validation", "test"):
        if any(split in sizes for sizes in splits.values()):
            rows.append([f"({split})", *(str(sizes.get(split, "-")) for sizes in splits.values())])
    sizes_found = f"{len(catalog):,} images, {len(catalog.domains)} domains, {len(catalog.classes)} classes"
    print(f"{sizes_found}, read as {catalog.layout}\n")
    print(text_table(["class", *catalog.domains], rows))
    if unsplit := [name for name, sizes in splits.items() if "validation" not in sizes]:
        print(f"As sources, these get a seeded, stratified 9 : 1 validation split: {printable(', '.join(unsplit))}")
    if catalog.ignored:
        print(f"Ignored (--json lists all):{listing(catalog.ignored, 20)}")
    return 0
