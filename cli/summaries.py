"""Results in words and tables."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from autotune.cli.output import at_most, clipped, dollars, duration, percent, table

if TYPE_CHECKING:
    from autotune.auditing.audit import Audit
    from autotune.commands.grade import Grade
    from autotune.commands.plan import Estimate
    from autotune.method.records import Edition
    from autotune.results.result import Damaged, Result

_WHY = {
    "certified": "An earlier version certified it on the newer rows alone.",
    "certificate_too_small": "So few held-out prompts can certify no less: add prompts, or raise epsilon.",
    "phases_done": "It ran all its phases.",
    "budget": "Its budget is spent: raise it and run again to go on.",
    "pool_exhausted": "The pool has no more prompts worth buying: add some and run again.",
    "plateau": "More traces have stopped helping: try a larger student, and check the gold answers.",
    "weak_learner_failed": "The weak learner's error stayed above err★: raise weak_size, or try a larger student.",
    "source_failing": "Nearly all of the source's replies fail the verifier.",
}


def verdict(result: "Result") -> str:
    target = percent(result.epsilon)
    if result.stop_reason is None:
        return f"Unfinished. If no process is working on it, `autotune resume` goes on toward {target}."
    seen = f"It failed {result.n_wrong:,} of {result.n_holdout:,} held-out prompts ({percent(result.error)})."
    bound = f"with {percent(1 - result.delta)} confidence its error is at most {at_most(result.error_bound)}"
    if result.certified:
        return f"Certified: {bound}, within the target of {target}. {seen}"
    return f"Not certified at the target of {target}: {bound}. {seen} {_WHY[result.stop_reason]}"


def costs(result: "Result") -> list[tuple[str, str]]:
    rows = [
        ("teacher traces", f"{result.n_cot:,}", not result.n_reference),
        ("the student's own", f"{result.n_solved:,}, from trying failures again", result.n_solved),
        ("traces you owned", f"{result.n_owned:,}", result.n_owned),
        (
            "reference rollouts",
            f"{result.n_reference:,}, with no verified trace for {percent(result.eta)} of prompts",
            result.n_reference,
        ),
        ("money", money(result), result.n_paid or result.usd_standalone or result.usd_account),
        ("student rollouts", f"{result.n_student:,} to screen, {result.n_eval:,} to evaluate", True),
        ("Acc_x ≥ 3/5", f"on {percent(result.share_accurate)} of prompts", result.pass_at_k),
        ("pass@k", ", ".join(f"{k}: {percent(share)}" for k, share in result.pass_at_k.items()), result.pass_at_k),
        ("the bound is for", str(result.population), result.population),
        ("phases", f"{len(result.phases)}, in {duration(result.seconds)}", True),
    ]
    return [(name, text) for name, text, applies in rows if applies]


def money(result: "Result") -> str:
    text = f"Spent {dollars(result.usd)} on {result.n_paid:,} requests"
    if result.n_unconfirmed:
        set_aside = dollars(result.usd_unconfirmed)
        text += f", of which {set_aside} is set aside for {result.n_unconfirmed:,} whose cost is not known"
    if (reused := result.usd_standalone - (result.usd - result.usd_unconfirmed)) > 5e-5:
        text += f"; replies worth {dollars(reused)} were in the trace store"
    if result.usd_account - result.usd > 5e-5:
        text += f"; {dollars(result.usd_account)} with the pilots and other runs that share its budget"
    return text


def remarks(result: "Result") -> list[str]:
    if not result.other_runs:
        return result.notes
    warning = "These runs looked at the same prompts, and picking the best of them weakens the bound"
    return [*result.notes, f"{warning}: {', '.join(result.other_runs)}."]


def summary(result: "Result") -> str:
    details = table(
        ("  method", result.method), [(f"  {name}", text) for name, text in [*costs(result), ("folder", result.path)]]
    )
    return "\n".join([f"{result.name}: {verdict(result)}", details, *remarks(result)])


def listing(runs: Sequence["Result | Damaged"]) -> str:
    from autotune.results.result import Damaged

    if not runs:
        return "No runs yet. Try `autotune demo`."
    rows, damage = list[tuple[str, ...]](), []
    for run in runs:
        if isinstance(run, Damaged):
            rows.append((run.name, "-", "damaged", "-", "-", "-"))
            damage.append(run.damage)
        else:
            is_void = run.stop_reason == "certified" and not run.certified
            state = "needs resume" if is_void else run.stop_reason or "unfinished"
            rows.append((run.name, run.method, state, at_most(run.error_bound), f"{run.n_cot:,}", dollars(run.usd)))
    return "\n".join([table(("run", "method", "state", "bound", "traces", "spent"), rows), *damage])


def comparison(results: Sequence["Result"], equal_traces: bool = False) -> str:
    from autotune.commands.compare import MedianAndRange, by_method

    def cell(runs: list["Result"], field: str, show: Callable[[float], str]) -> str:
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
        if not equal_traces and (reasons := sorted({str(run.stop_reason) for run in runs if not run.certified})):
            lines.append(
                f"{method} did not always get there ({', '.join(reasons)}), so its cost is not a cost at equal error."
            )
    return "\n".join(lines)


def sides(of: "Estimate | Edition") -> str:
    return f"{of.n_pool:,} in the pool, {of.n_validation:,} for validation, {of.n_certificate:,} for the certificate"


def estimate(plan: "Estimate") -> str:
    rows = [
        ("prompts", f"{plan.n_prompts:,}: {sides(plan)}"),
        ("traces", f"from {plan.traces_least:,} to {plan.traces_most:,}: the run stops as soon as it is certified"),
        ("time", f"roughly {duration(plan.seconds_most)} for all, screening {plan.screened_per_second:,.1f} a second"),
    ]
    if plan.usd_most is not None:
        each = (
            f"${plan.usd_per_trace:.5f} a trace {'in the pilot' if plan.pilot else 'at worst; --pilot N measures it'}"
        )
        rows.append(("money", f"up to {dollars(plan.usd_most)}, at {each}"))
    lines = [f"{plan.name} is ready to run: {plan.method}, to a certified {percent(plan.epsilon)}."]
    lines += [f"  {name:8} {text}" for name, text in rows] + plan.notes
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


def grades(kind: str, rows: Sequence["Grade"]) -> str:
    counts = Counter(row["outcome"] for row in rows)
    shown = table(
        ("row", "outcome", "extracted", "gold"),
        [(r["row"], r["outcome"], clipped(r["extracted"], 40), clipped(r["gold"], 40)) for r in rows],
    )
    return f"{shown}\n\n{kind} verifier, {len(rows):,} rows: " + ", ".join(
        f"{n:,} {outcome}" for outcome, n in counts.most_common()
    )


def findings(audit: "Audit") -> str:
    lines = [f"The audit of {audit.path} {'passed' if audit.passed else 'FAILED'}."]
    lines += [f"  broken       {failure['file']}: {failure['rule']}" for failure in audit.failures]
    return "\n".join(
        lines
        + [f"  checked      {text}" for text in audit.checked]
        + [f"  not checked  {text}" for text in audit.unchecked]
        + [f"  note         {text}" for text in audit.notes]
    )
