"""A result in words."""

from typing import TYPE_CHECKING

from autotune.results.wording import at_most, dollars, duration, percent, table

if TYPE_CHECKING:
    from autotune.results.result import Result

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
