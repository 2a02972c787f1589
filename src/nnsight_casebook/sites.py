"""Names for places in a model: ``L9H9``, ``L3.mlp``, ``L9H9.q@-1``."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .errors import CasebookError

INSIDE_HEAD = ("q", "k", "v", "pattern")
HEAD_PARTS = ("heads", "cross_heads", *INSIDE_HEAD)
LAYER_PARTS = ("attn", "mlp", "resid", "cross")
PARTS = (*HEAD_PARTS, *LAYER_PARTS)

Position = int | str
Key = tuple[int, str]
"""A layer and a part: one tensor of a run."""

_SPELLING = re.compile(
    r"L(?P<layer>\d+)(?:\.?(?P<kind>[HX])(?P<head>\d+))?(?:\.(?P<part>[a-z]+))?(?:\s*@\s*(?P<position>.+))?",
    re.IGNORECASE,
)
_VALID = (
    "Write a head as 'L9H9', a layer's part as 'L3.attn', 'L3.mlp' or 'L3.resid', a part of a head as "
    "'L9H9.q', '.k', '.v' or '.pattern', and cross-attention as 'L7X2' or 'L7.cross'. "
    "Add '@-1', '@3' or '@name' for one position."
)


@dataclass(frozen=True)
class Site:
    """A part of one layer, perhaps of one head, perhaps at one position."""

    layer: int
    part: str
    head: int | None = None
    position: Position | None = None

    @property
    def key(self) -> Key:
        return self.layer, self.part

    def at(self, position: Position | None) -> "Site":
        return replace(self, position=position)

    def __str__(self) -> str:
        head = "" if self.head is None else f"{'X' if self.part == 'cross_heads' else 'H'}{self.head}"
        part = "" if self.part in ("heads", "cross_heads") else f".{self.part}"
        position = "" if self.position is None else f"@{self.position}"
        return f"L{self.layer}{head}{part}{position}"


def parse_site(name: object) -> Site:
    match = _SPELLING.fullmatch(name.strip().replace("−", "-")) if isinstance(name, str) else None
    if match:
        kind, part = (match["kind"] or "").upper(), (match["part"] or "").lower()
        position = match["position"]
        if position and re.fullmatch(r"[+-]?\d+", position):
            position = int(position)
        if not kind and part in LAYER_PARTS:
            return Site(int(match["layer"]), part, None, position)
        if kind and (not part or (kind == "H" and part in INSIDE_HEAD)):
            part = part or ("heads" if kind == "H" else "cross_heads")
            return Site(int(match["layer"]), part, int(match["head"]), position)
    raise CasebookError(f"{name!r} is not a site. {_VALID}")


def parse_sites(names: str | Iterable[str]) -> list[Site]:
    """One site, several in one string with commas between them, or a list."""
    if isinstance(names, str):
        names = names.split(",")
    elif isinstance(names, set | frozenset):
        names = sorted(names)
    elif not isinstance(names, Iterable):
        names = [names]
    sites = [parse_site(name) for name in names]
    if not sites:
        raise CasebookError(f"The list of sites is empty. {_VALID}")
    seen: set[Site] = set()
    for site in sites:
        if site in seen:
            raise CasebookError(f"Site {site} is listed twice. List each site once.")
        seen.add(site)
    return sites
