"""What the commands print."""

import json
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from autotune.results.summary import expectation, failed_firing
from autotune.results.wording import at_most, clipped, date, dollars, duration, percent, sides, table

if TYPE_CHECKING:
    from autotune.auditing.audit import Audit
    from autotune.commands.grade import Grade
    from autotune.commands.init import Written
    from autotune.commands.plan import Estimate
    from autotune.commands.preview import Preview
    from autotune.results.home import Damaged
    from autotune.results.result import Result


def listing(runs: Sequence[Result | Damaged]) -> str:
    from autotune.results.home import Damaged

    if not runs:
        return "No runs yet. Try `autotune demo`."
    rows, troubles = list[tuple[str, ...]](), []
    for run in runs:
        if isinstance(run, Damaged):
            rows.append((run.name, "-", "damaged", "-", "-", "-", "-"))
            troubles.append(run.damage)
        else:
            spent = f"{run.n_cot:,}", dollars(run.usd)
            rows.append((run.name, run.method, _state(run), at_most(run.error_bound), *spent, date(run.updated_at)))
            troubles += [f"{run.name}: {failure}"] if (failure := failed_firing(run)) else []
    return "\n".join([table(("run", "method", "state", "bound", "traces", "spent", "last step"), rows), *troubles])


def _state(run: Result) -> str:
    if run.is_running:
        return "at work"
    if failed_firing(run):
        return "firing failed" if run.last_firing and run.last_firing.failure else "not served"
    if run.stop_reason == "certified":
        return "certified" if run.certified else "needs resume"
    return f"stopped: {run.limit}" if run.stop_reason else "unfinished"


def schedules(found: Sequence[dict[str, Any]]) -> str:
    def last(firing: Any) -> str:
        return f"{firing.state}, {date(firing.started_at)}" if firing else "-"

    rows = [(row["name"], row["when"], row["served"], last(row["last_firing"]), row["config"]) for row in found]
    return table(("name", "when", "served", "last firing", "config"), rows)


def comparison(results: Sequence[Result], equal_traces: bool = False) -> str:
    from autotune.commands.compare import MedianAndRange, by_method

    def cell(runs: list[Result], field: str, show: Callable[[float], str]) -> str:
        values = MedianAndRange.of([getattr(run, field) for run in runs])
        return show(values.median) + (f" ({show(values.least)} to {show(values.most)})" if len(runs) > 1 else "")

    whole: Callable[[float], str] = "{:,.0f}".format
    columns: list[Any] = [
        ("traces", "n_cot", whole),
        ("reference", "n_reference", whole),
        ("screening", "n_student", whole),
        ("cost", "usd_standalone", dollars),
    ]
    columns = [c for c in columns if any(getattr(run, c[1]) for run in results)]
    columns += [("error", "error", percent), ("bound", "error_bound", at_most), ("time", "seconds", duration)]
    groups, target = by_method(results), percent(results[0].epsilon)
    rows = [
        (m, f"{sum(r.certified for r in runs)} of {len(runs)}", *(cell(runs, *c[1:]) for c in columns))
        for m, runs in groups.items()
    ]
    lines = [table(("method", f"certified {target}", *(c[0] for c in columns)), rows)]
    if len(results) > len(groups):
        lines.append("Medians over seeds, with ranges.")
    for method, runs in groups.items():
        if not equal_traces and (reasons := sorted({str(run.limit) for run in runs if not run.certified})):
            lines.append(
                f"{method} did not always get there (its limit: {', '.join(reasons)}), "
                "so its cost is not a cost at equal error."
            )
    return "\n".join(lines)


def one_row(row: Preview) -> str:
    parts = [("The student sees", _chat(row.student))]
    if row.teacher:
        parts.append(("The teacher sees", _chat(row.teacher)))
    if row.trace:
        parts.append(("The recorded trace is", _excerpt(row.trace)))
    parts.append((f"The {row.verifier} verifier expects", "no gold answer" if row.gold is None else _excerpt(row.gold)))
    return "\n".join(
        [*(f"{title}:\n{textwrap.indent(text, '  | ', lambda _: True)}" for title, text in parts), *row.reading]
    )


def _chat(turns: Sequence[dict[str, Any]]) -> str:
    lines = []
    for turn in turns:
        lines += [f"[{key}] {_excerpt(json.dumps(turn[key]))}" for key in ("tools", "tool_calls") if key in turn]
        lines.append(_excerpt(turn["content"] if len(turns) == 1 else f"[{turn['role']}] {turn['content']}"))
    return "\n".join(lines)


def _excerpt(text: str) -> str:
    """Both ends: a long context is followed by its question."""
    return text if len(text) <= 1600 else f"{text[:700]} [{len(text) - 1400:,} more characters] {text[-700:]}"


def new_config(written: Written) -> str:
    advice = "If that is not how the file should be read, remove the config, and see `autotune init --help`."
    return "\n".join([f"Wrote {written.path}:\n\n{written.config}", one_row(written.preview), *written.notes, advice])


def estimate(plan: Estimate) -> str:
    limit = (
        "the run stops as soon as it is certified" if plan.traces_most else "it is certified, or its budget is spent"
    )
    rows = [
        ("prompts", f"{plan.n_prompts:,}: {sides(plan)}"),
        ("traces", f"from {plan.traces_least:,} to {plan.traces_most:,}: {limit}"),
        ("time", f"roughly {duration(plan.seconds_most)} for all, screening {plan.screened_per_second:,.1f} a second"),
    ]
    if plan.forecast:
        rows.insert(1, ("forecast", f"by the run's curve so far, {expectation(plan.forecast, 'traces')}"))
    if plan.usd_most is not None:
        rows.append(
            ("money", f"up to {dollars(plan.usd_most)}, at ${plan.usd_per_trace:.5f} a trace {plan.price_basis}")
        )
    state = "is ready to run" if plan.traces_most else "would buy nothing"
    lines = [f"{plan.name} {state}: {plan.method}, to a certified {percent(plan.epsilon)}."]
    lines += [f"  {name:8} {text}" for name, text in rows] + ["", one_row(plan.preview), *plan.notes]
    if pilot := plan.pilot:
        for reply in pilot["replies"]:
            lines.append(
                f"\n[{reply['outcome']}] gold {reply['gold']!r}, stated {reply['answer']!r}"
                f"\n  > {clipped(reply['prompt'], 300)}"
            )
            lines.append(f"  {clipped(reply['cause'] or reply['trace'], 600)}")
        lines.append(
            f"\n{percent(pilot['accuracy'])} of {len(pilot['replies'])} replies were kept, for {dollars(pilot['usd'])}."
        )
        if pilot["n_hidden"]:
            lines.append(f"{pilot['n_hidden']} replies were billed for reasoning that the server hid.")
    return "\n".join(lines)


def grades(kind: str, rows: Sequence[Grade]) -> str:
    counts = Counter(row["outcome"] for row in rows)
    shown = table(
        ("row", "outcome", "extracted", "gold"),
        [(r["row"], r["outcome"], clipped(r["extracted"], 40), clipped(r["gold"], 40)) for r in rows],
    )
    return f"{shown}\n\n{kind} verifier, {len(rows):,} rows: " + ", ".join(
        f"{n:,} {outcome}" for outcome, n in counts.most_common()
    )


def findings(audit: Audit) -> str:
    lines = [f"The audit of {audit.path} {'passed' if audit.passed else 'FAILED'}."]
    lines += [f"  broken       {failure['file']}: {failure['rule']}" for failure in audit.failures]
    return "\n".join(
        lines
        + [f"  checked      {text}" for text in audit.checked]
        + [f"  not checked  {text}" for text in audit.unchecked]
        + [f"  note         {text}" for text in audit.notes]
    )
