"""The stored model that a run is fine-tuned from: `init_from`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from freqdg.data.names import name_key
from freqdg.errors import UserError
from freqdg.models import ModelSpec
from freqdg.training.config import Config
from freqdg.training.inference import model_path, stored_spec
from freqdg.training.methods import METHODS, Method, known_method
from freqdg.training.run_folder import read_tensors


@dataclass(frozen=True)
class Origin:
    path: Path
    spec: ModelSpec
    classes: list[str]
    extension: dict[str, Any] | None

    def method(self) -> type[Method]:
        """The one whose layers it has."""
        if self.extension:
            return known_method(self.extension["method"])
        return METHODS["ffdi" if self.spec.bands else "famlp" if self.spec.lff or self.spec.lre else "erm"]

    def settings(self) -> dict[str, Any]:
        """Those that give its architecture."""
        spec = self.spec
        keys = ["backbone", "image_size", *(("lff", "lre", "lre_width", "lre_rank") if spec.lff or spec.lre else ())]
        bands = {band: band in spec.bands for band in ("high", "low") if spec.bands}
        added = self.extension["settings"] if self.extension else {}
        added = {key: value for key, value in added.items() if key not in Config.model_fields}
        return added | {key: getattr(spec, key) for key in keys} | bands

    def spec_for(self, config: Config, num_classes: int) -> ModelSpec:
        """All of its layers, and those that the method adds."""
        old = self.spec
        new = replace(old, num_classes=num_classes, image_size=config.image_size, **config.architecture())
        lost = {
            f"its backbone, {old.backbone}": config.backbone != old.backbone,
            "its filters": old.lff and not new.lff,
            f"its enhancement, of width {old.lre_width}": old.lre and (not new.lre or new.lre_width != old.lre_width),
            f"its bands, {' and '.join(old.bands)}": old.bands and new.bands != old.bands,
            f"what {self.method().__name__} added": self.extension
            and self.method().extend is not config._method.extend,
        }
        if found := [what for what, is_lost in lost.items() if is_lost]:
            raise UserError(f"init_from takes the whole of {self.path}, and these settings would lose {found[0]}")
        return new

    def has_classes(self, classes: tuple[str, ...]) -> bool:
        return list(map(name_key, classes)) == list(map(name_key, self.classes))


def read_origin(run: str) -> Origin:
    record = read_tensors(path := model_path(run), prefixes=())[1]
    return Origin(path, stored_spec(path, record), record["classes"], record.get("extension"))
