"""The training flow. Every method is this loop; its curriculum says what each round does.

The run's folder is the only state. The flow reads each task's inputs from it and records each task's output in it, so
a step that is on record is never done again. `Job.call` also hands a task its `Shards`, whose work reaches the prompts
and the models through a `Workbench`, here or on a Dask worker.
"""

from prefect import flow
from prefect.states import State

from autotune.flows.job import Job
from autotune.method import certificate
from autotune.method.moves import next_move
from autotune.method.records import Look, Plan, Queried, Ranked, Sampled, Trained
from autotune.prompts.enlarging import enlargement
from autotune.results.notes import certificate_notes, prompt_notes
from autotune.results.result import from_record
from autotune.services.prefect_runs import final_state
from autotune.steps import inputs
from autotune.steps.output import StepOutput
from autotune.steps.preparing import read_again
from autotune.steps.sampling import selection
from autotune.storage.spending import discard_purchases, open_ledger
from autotune.tasks.calibrate import calibrate
from autotune.tasks.certify import certify
from autotune.tasks.measure import measure
from autotune.tasks.query import query
from autotune.tasks.rank import rank
from autotune.tasks.retry import retry
from autotune.tasks.sample import sample
from autotune.tasks.train import train


@flow(name="autotune", persist_result=False, validate_parameters=False)
def train_until_certified(job: Job) -> State | None:
    """Rounds of rank, sample, retry, query, train and measure, until the error is certified or the run stops."""
    run = job.run
    with job.reporting():
        _record_config(job)
        was_buying_unlabelled = Plan in run.history.open_round and run.history.edition.n_unlabelled
        _finish_open_move(job)  # an interrupted move, on the prompts that it began with
        if was_buying_unlabelled and job.prepared.new_edition:
            job.prepared = read_again(run, job.prepared)
        if new := job.prepared.new_edition:  # the prompt files, as they were read before the flow began
            job.record(StepOutput(new.edition, new.others, large_tables=new.sets))
            job.warn(*prompt_notes(new.edition))
        while certificate.has_work(run.history):
            if larger := enlargement(run, run.history, run.components.curriculum):
                job.record(StepOutput(larger.edition, larger.others, large_tables=larger.sets))
            job.warn(*certificate_notes(run.history))
            move = next_move(run.history, run.components.curriculum)
            job.record(inputs.step_of(run, move))
            _finish_open_move(job)
    return final_state(from_record(run)) if job.is_tracked else None


def _finish_open_move(job: Job) -> None:
    """Do what is left of the round or the look in hand."""
    run, history = job.run, job.run.history
    if isinstance(plan := history.open_round.get(Plan), Plan):
        _finish_round(job, plan)
    elif look := history.open_look:
        prompts, earlier = run.by_look[look.number, Look].table("look"), inputs.earlier_verdicts(run, look)
        job.record(job.call(certify, look, prompts=prompts, earlier=earlier))
    elif move := history.open_thresholds:
        prompts, earlier = inputs.numbered(run, move.side), inputs.earlier_confidences(run, move)
        job.record(job.call(calibrate, move, prompts=prompts, earlier=earlier))


def _finish_round(job: Job, plan: Plan) -> None:
    run, history = job.run, job.run.history
    seed, done = run.config.seed, history.open_round
    if Ranked not in done:
        job.record(job.call(rank, plan, seed=seed))
    if Sampled not in done:
        accepted = job.call(sample, plan, seed=seed, ranks=inputs.ranks(run, plan))
        retries = job.call(retry, plan, positions=inputs.to_retry(run, accepted)) if plan.retries else None
        job.record(selection(plan, accepted, retries))
    if Queried not in done:
        with open_ledger(run, job.usd_share) as ledger:
            source, wanted = run.components.source, inputs.to_query(run, plan)
            job.record(job.call(query, plan, source=source, wanted=wanted, ledger=ledger, warn=job.warn))
        discard_purchases(run)
    if Trained not in done:
        student, examples = run.components.student, inputs.to_train(run, plan)
        job.record(job.call(train, plan, student=student, examples=examples, seed=seed, draft=run.journal.draft()))
    job.record(job.call(measure, plan, validation=inputs.to_measure(run, plan)))


def _record_config(job: Job) -> None:
    run, history, configured = job.run, job.run.history, job.prepared.configured
    if configured:
        if configured.source_keys or configured.replaces_source or history.n_deferred:
            run.journal.discard("rank*")  # shards that were ranked without the prompts that this reopens
        if history.records and configured.code != history.configured.code:
            for step in ("rank", "retry", "measure", "certify", "calibrate"):  # shards that other code has judged
                run.journal.discard(f"{step}*")
        job.record(StepOutput(configured))
    job.warn(*job.prepared.warnings)
    run.components = job.prepared.components  # with the student that has been loaded already
