"""Drawing settings at random, for a sweep."""

import math
import random
import re
from dataclasses import dataclass
from typing import Any

from freqdg.errors import UserError
from freqdg.training.settings import parse_value


@dataclass(frozen=True)
class Range:
    """`KEY=uniform(LOW,HIGH)`, `KEY=log(LOW,HIGH)` or `KEY=[A,B,...]`."""

    key: str
    kind: str
    values: tuple[Any, ...]

    @classmethod
    def parse(cls, text: str) -> "Range":
        key, _, rule = (part.strip() for part in text.partition("="))
        key = key.replace("-", "_")
        if match := re.fullmatch(r"(uniform|log)\((.+),(.+)\)", rule):
            kind, low, high = match[1], parse_value(match[2]), parse_value(match[3])
            if not all(type(x) in (int, float) and math.isfinite(x) for x in (low, high)) or not low < high:
                raise UserError(f"--search {text}: the bounds must be two numbers, the lower first")
            if kind == "log" and low <= 0:
                raise UserError(f"--search {text}: the bounds of a logarithmic range must be above 0")
            return cls(key, kind, (low, high))
        if not (match := re.fullmatch(r"\[(.+)\]", rule)):
            raise UserError(f"--search {text}: write KEY=uniform(LOW,HIGH), KEY=log(LOW,HIGH) or KEY=[A,B,...]")
        listed = parse_value(rule)
        return cls(
            key,
            "choice",
            tuple(listed if isinstance(listed, list) else (parse_value(word.strip()) for word in match[1].split(","))),
        )

    def draw(self, seed: int, trial: int, whole: bool) -> Any:
        """The same for every method and target, and whatever else is searched. A `whole` number is rounded."""
        source = random.Random(f"{self.key} {seed} {trial}")
        if self.kind == "choice":
            return self.values[int(source.random() * len(self.values))]
        (low, high), share = self.values, source.random()
        value = low * (high / low) ** share if self.kind == "log" else low + (high - low) * share
        return round(value) if whole else min(max(float(f"{value:.3g}"), low), high)

    def __str__(self) -> str:
        listed = ",".join(str(value).lower() if isinstance(value, bool) else str(value) for value in self.values)
        return f"[{listed}]" if self.kind == "choice" else f"{self.kind}({listed})"
