"""References to earlier calls' results: `$var1$` for a whole one, `$var1.city.name$` for a part."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from .matching import Accepted
from .values import texts_in, with_texts

_REFERENCE = re.compile(r"\$([A-Za-z_]\w*)((?:[.\[][^$]*)?)\$")


@dataclass(frozen=True)
class Reference:
    label: str
    depth: int  # 0 for a whole result; each key or index adds 1


def label_of(place: int) -> str:
    """What the result of an episode's call is known by. Places count from 0."""
    return f"var{place + 1}"


def references(call: Accepted, earlier: int) -> list[Reference]:
    """The call's references to the results of the first `earlier` calls."""
    labels = set(map(label_of, range(earlier)))
    return [
        Reference(label, len(re.findall(r"[.\[]", path)))
        for text in texts_in(call.shortest.arguments)
        for label, path in _REFERENCE.findall(text)
        if label in labels
    ]


def relabelled(call: Accepted, labels: Mapping[str, str]) -> Accepted:
    def relabel(text: str) -> str:
        return _REFERENCE.sub(lambda found: f"${labels.get(found[1], found[1])}{found[2]}$", text)

    return replace(call, arguments=with_texts(call.arguments, relabel))
