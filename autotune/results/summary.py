"""A result in words."""

from typing import TYPE_CHECKING

from autotune.results.wording import at_most, date, dollars, duration, percent, sides, table

if TYPE_CHECKING:
    from autotune.method.forecast import Forecast
    from autotune.results.result import Result
    from autotune.storage.run import Run


def verdict(result: Result) -> str:
    target = percent(result.epsilon)
    if result.is_running:
        return f"At work, toward a certified {target}."
    if result.stop_reason is None:
        return f"Unfinished, and no process is at work on it. `autotune resume` goes on toward {target}."
    seen = f"It failed {result.n_wrong:,} of {result.n_holdout:,} held-out prompts ({percent(result.error)})."
    bound = f"with {percent(1 - result.delta)} confidence its error is at most {at_most(result.error_bound)}"
    if result.certified:
        return f"Certified: {bound}, within the target of {target}. {seen}"
    missed = f"Not certified at the target of {target}: {bound}. {seen}"
    if result.confident_share is None:
        return missed
    share, share_bound = percent(result.confident_share), at_most(result.confident_error_bound)
    return f"{missed} It answers {share} of prompts with at most {share_bound} error; send the rest to the teacher."


def failed_firing(result: Result) -> str | None:
    """What is wrong with the run's schedule."""
    firing = result.last_firing
    if firing and firing.state == "failed":
        return f"The schedule's last firing, of {date(firing.started_at)}, FAILED. {firing.failure}"
    if firing and firing.is_served is False:
        return f"No process serves its schedule, which last fired at {date(firing.started_at)}. Start it, or remove it."
    return None


def outlook(result: Result) -> list[tuple[str, str]]:
    """For a run that is not certified: why, what to do, and what that would take."""
    rows = [("the limit", f"{result.limit}. {result.cause}"), ("next", str(result.next_step))] if result.limit else []
    if result.forecast and result.limit in (None, "budget", "student"):
        rows.append(("forecast", expectation(result.forecast, "rollouts" if result.n_reference else "traces")))
    return rows


def expectation(forecast: Forecast, unit: str) -> str:
    if not forecast.is_in_reach:
        return "the target looks out of reach for this student on these prompts"
    if forecast.traces_most is None:
        cost = f" ({dollars(forecast.usd_least)})" if forecast.usd_least else ""
        return f"at least {forecast.traces_least:,} more {unit}{cost}, and it may be out of reach"
    cost = f" ({dollars(forecast.usd_least)} to {dollars(forecast.usd_most or 0)})" if forecast.usd_least else ""
    return f"{forecast.traces_least:,} to {forecast.traces_most:,} more {unit}{cost}"


def setting(run: Run) -> list[tuple[str, str]]:
    """What the run is of."""
    config, student = run.config, run.config.student.model_dump()
    data = (
        config.prompts.path.name if config.prompts else f"the built-in {config.problem and config.problem.name} problem"
    )
    return [
        ("student", student.get("model") or student.get("class") or student["kind"]),
        (config.source.role, config.source.label),
        ("data", f"{data}: {sides(run.history.edition)}" if run.editions else data),
        ("verifier", config.verifier.function or config.verifier.kind or "exact"),
    ]


def costs(result: Result) -> list[tuple[str, str]]:
    rows = [
        ("before training", f"{percent(result.starting_error)} error", result.starting_error is not None),
        ("teacher traces", f"{result.n_cot:,}", not result.n_reference),
        ("unverified", f"{result.n_unverified:,} of those, on prompts with no gold answer", result.n_unverified),
        (
            "the teacher's error",
            f"{percent(result.teacher_error)} of its first answers to {result.n_teacher_checked:,} labelled prompts",
            result.n_teacher_checked and (result.n_unlabelled or result.n_unverified),
        ),
        ("the student's own", f"{result.n_solved:,}, from trying failures again", result.n_solved),
        ("gold answers", f"{result.n_gold:,} learned beside the traces", result.n_gold),
        ("traces you owned", f"{result.n_owned:,}", result.n_owned),
        (
            "reference rollouts",
            f"{result.n_reference:,}, with no verified trace for {percent(result.eta)} of prompts",
            result.n_reference,
        ),
        ("money", money(result), result.n_paid or result.usd_standalone or result.usd_account),
        ("student rollouts", f"{result.n_student:,} to screen, {result.n_eval:,} to evaluate", True),
        (
            "usually right",
            f"in three samples of five, on {percent(result.share_accurate)} of prompts",
            result.pass_at_k,
        ),
        ("pass@k", ", ".join(f"{k}: {percent(share)}" for k, share in result.pass_at_k.items()), result.pass_at_k),
        ("the bound is for", str(result.population), result.population),
        (
            "time",
            f"{duration(result.seconds)} of work, from {date(result.started_at)} to {date(result.updated_at)}",
            True,
        ),
        ("last firing", f"{firing.state}, {date(firing.started_at)}" if (firing := result.last_firing) else "", firing),
    ]
    return [(name, text) for name, text, applies in rows if applies]


def money(result: Result) -> str:
    text = f"Spent {dollars(result.usd)} on {result.n_paid:,} requests"
    if result.n_unconfirmed:
        set_aside = dollars(result.usd_unconfirmed)
        text += f", of which {set_aside} is set aside for {result.n_unconfirmed:,} whose cost is not known"
    if (reused := result.usd_standalone - (result.usd - result.usd_unconfirmed)) > 5e-5:
        text += f"; replies worth {dollars(reused)} were in the trace store"
    if result.usd_account - result.usd > 5e-5:
        text += f"; {dollars(result.usd_account)} with the pilots and other runs that share its budget"
    return text


def remarks(result: Result) -> list[str]:
    found, firing = [*result.notes], result.last_firing
    if firing and firing.n_set_aside:
        found += [
            f"The schedule has set {firing.n_set_aside:,} bad rows aside:",
            *(f"  {row}" for row in firing.set_aside[:3]),
        ]
    if others := result.other_runs:
        warning = "These runs looked at the same prompts, and picking the best of them weakens the bound"
        found.append(f"{warning}: {', '.join(others[:10])}{f' and {len(others) - 10:,} more' if others[10:] else ''}.")
    return found


def summary(result: Result) -> str:
    rows = [*outlook(result), ("method", result.method), *costs(result), ("folder", result.path)]
    first, *others = [(f"  {name}", text) for name, text in rows]
    failure = failed_firing(result)
    headline = f"{failure}\nThe run itself: {verdict(result)}" if failure else verdict(result)
    return "\n".join([f"{result.name}: {headline}", table(first, others), *remarks(result)])
