"""What an evaluation found."""

from dataclasses import dataclass

from hitfast.errors import printable


@dataclass(frozen=True)
class Report:
    """`report["fd_dinov2"]` is one score, and `print(report)` shows them all. docs/evaluating.md defines them."""

    scores: dict[str, float]
    held_out: dict[str, float]
    """What real, held-out photographs score in place of the translations."""
    accuracy_by_leaf: dict[str, float]
    networks: dict[str, str]
    counts: dict[str, int]
    warnings: dict[str, str]
    """By kind: `ignores_source`, `ignores_target`, `collapse` or `memorisation`."""

    def __getitem__(self, name: str) -> float:
        return self.scores[name]

    def __str__(self) -> str:
        lines = [f"{'':24}{'model':>9}{'held-out' if self.held_out else '':>10}"]
        for name, value in self.scores.items():
            real = figure(name, self.held_out[name]) if name in self.held_out else ""
            lines.append(f"{name:24}{figure(name, value):>9}{real:>10}")
        lines += [
            "",
            "Networks: " + ", ".join(f"{role} {printable(source)}" for role, source in self.networks.items()),
            "Counts: " + ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in self.counts.items()),
            *(f"Warning: {warning}" for warning in self.warnings.values()),
        ]
        return "\n".join(line.rstrip() for line in lines)


def figure(name: str, value: float) -> str:
    return f"{value:.{ {'fd_dinov2': 0, 'fid': 1, 'kid': 4}.get(name, 3) }f}"
