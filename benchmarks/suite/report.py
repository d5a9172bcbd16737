"""The suite's table, in Markdown."""

from statistics import fmean, geometric_mean, stdev

from .methods import Outcome
from .tasks import DEVELOPMENT, TASKS

_HEADINGS = ("No penalty", "Early stopping", "Weight decay, stopped", "Grid's best", "`Auto`")


def ratio(outcomes: list[Outcome], rival: str) -> float:
    """Auto's test loss over a rival's, paired by seed."""
    return geometric_mean(outcome.auto / getattr(outcome, rival) for outcome in outcomes)


def _row(name: str, outcomes: list[Outcome]) -> str:
    task, columns = TASKS[name], list(zip(*outcomes, strict=True))
    cells = [f"{fmean(c):.3f}" + (f" ± {stdev(c):.3f}" if len(c) > 1 else "") for c in columns]
    winner = min(range(len(cells)), key=lambda column: fmean(columns[column]))
    cells[winner] = f"**{cells[winner]}**"
    label = name + ("*" if name in DEVELOPMENT else "")
    row = [label, f"{task.penalty.__name__}, {task.mode}", *cells, f"{ratio(outcomes, 'grid'):.2f}"]
    return f"| {' | '.join(row)} |"


def report(results: dict[str, list[Outcome]]) -> str:
    lines = [f"| Task | Penalty | {' | '.join(_HEADINGS)} | `Auto` / grid |", "|---" * 8 + "|"]
    lines += [_row(name, outcomes) for name, outcomes in results.items()]
    lines += ["", "| `Auto`'s test loss over | All tasks | Held-out tasks | Worst task |", "|---" * 4 + "|"]
    for rival, heading in zip(Outcome._fields[:-1], _HEADINGS, strict=False):
        ratios = {name: ratio(outcomes, rival) for name, outcomes in results.items()}
        held_out = [value for name, value in ratios.items() if name not in DEVELOPMENT]
        worst = max(ratios, key=lambda name: ratios[name])
        unseen = f"{geometric_mean(held_out):.3f}" if held_out else "–"
        lines.append(
            f"| {heading} | {geometric_mean(ratios.values()):.3f} | {unseen} | {ratios[worst]:.3f}, {worst} |"
        )
    lines.append("")
    for name in results:
        if not TASKS[name].needs_penalty:
            lines.append(
                f"{name} needs no penalty. Auto's loss is {ratio(results[name], 'none'):.3f} of none's."
            )
    return "\n".join(lines)
