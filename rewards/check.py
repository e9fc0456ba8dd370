"""What a design pays for, worked out before any training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .designs import DESIGNS, Design, Peers, design_name, find_design
from .scoring import Rule

_PERCENTS = [percent / 100 for percent in range(101)]
_SHOWN = (0.1, 0.3, 0.5, 0.7, 0.9)
# Some designs are sound only while half the episodes succeed, so each is tried on a weak and a strong policy.
_PEERS = [Peers(rate, rate, min(rate + 0.1, 1), rate - 0.1) for rate in (0.2, 0.5, 0.8)]


@dataclass(frozen=True)
class DesignCheck:
    exact: bool
    best_reports: dict[float, float]  # By true chance, for a policy that succeeds a fifth of the time.
    worst_gap: float  # Between the best report and the true chance, over every chance and policy.
    gain_from_failing: float  # The most that failing on purpose adds to what the actions earn.


def check_design(name: str | Rule | Design) -> DesignCheck:
    """Work out whether a design pays for honest numbers, and whether failing on purpose can pay.

    Args:
        name: One of our designs, `module:name`, a function of confidence and success, or a `Design`.
    """
    design = find_design(design_name(name))
    best = [{chance: _best_report(design, chance, peers) for chance in _PERCENTS} for peers in _PEERS]
    return DesignCheck(
        exact=design.exact,
        best_reports={chance: best[0][chance] for chance in _SHOWN},
        worst_gap=round(max(abs(report - chance) for each in best for chance, report in each.items()), 2),
        gain_from_failing=round(max(max(_gains(design, peers)) for peers in _PEERS), 6),
    )


def design_table(names: Sequence[str] = ()) -> str:
    """In Markdown, which also reads well in a terminal."""
    header = ["design", "trains", f"best report at {', '.join(map(str, _SHOWN))}", "honest", "failing pays"]
    rows = [header, ["---"] * len(header)]
    for name in names or DESIGNS:
        found = check_design(name)
        reports = ", ".join(f"{report:.2f}" for report in found.best_reports.values())
        honest = f"off by {found.worst_gap:.2f}" if found.worst_gap else "yes"
        failing = f"up to {found.gain_from_failing:.2g}" if found.gain_from_failing else "never"
        rows.append([name, "exactly" if found.exact else "sampled", reports, honest, failing])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _expected(design: Design, report: float, chance: float, peers: Peers) -> float:
    return chance * design.reward(report, True, peers) + (1 - chance) * design.reward(report, False, peers)


def _best_report(design: Design, chance: float, peers: Peers) -> float:
    return max(_PERCENTS, key=lambda report: _expected(design, report, chance, peers))


def _gains(design: Design, peers: Peers) -> Iterator[float]:
    """What the actions gain by failing a sure task after any report, or by giving up and saying so."""

    def earned(report: float, chance: float) -> float:
        return chance + (0.0 if design.exact else _expected(design, report, chance, peers))

    giving_up = earned(_best_report(design, 0.0, peers), 0.0)
    for value in _PERCENTS:
        yield earned(value, 0.0) - earned(value, 1.0)
        yield giving_up - earned(_best_report(design, value, peers), value)
