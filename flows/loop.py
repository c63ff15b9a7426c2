"""The phase loop. Every method is this loop; its curriculum says what each round does."""

from autotune import certificate
from autotune.flows.prepare import Prepared
from autotune.history import Look, Plan
from autotune.storage.notes import certificate_notes
from autotune.storage.prompts.enlarging import enlargement
from autotune.storage.run import Run
from autotune.tasks.certify import certify, look_table
from autotune.tasks.job import Done, Job
from autotune.tasks.measure import measure
from autotune.tasks.query import query
from autotune.tasks.rank import rank
from autotune.tasks.sample import sample
from autotune.tasks.train import train


def phase_loop(job: Job) -> None:
    run = job.run
    while certificate.has_work(run.history):
        if reading := enlargement(run, run.history, run.parts.curriculum):
            job.record(Done(*reading))
        job.warn(*certificate_notes(run.history))
        job.record(next_move(run))
        carry_out(job)


def next_move(run: Run) -> Done:
    """A round, a look at the certificate, or a stop. It is recorded before anything is done about it."""
    move = certificate.due_look(run.history) or run.parts.curriculum.next(run.history)
    return Done(move, {"look": look_table(run)} if isinstance(move, Look) else {})


def carry_out(job: Job) -> None:
    """Do what is left of the move in hand, whether it is new or was interrupted."""
    history = job.run.history
    match history.open_round.get(Plan) or history.open_look:
        case Plan() as plan:
            rank(job, plan)
            sample(job, plan)
            query(job, plan)
            train(job, plan)
            measure(job, plan)
        case Look() as look:
            certify(job, look)


def advance(job: Job, prepared: Prepared) -> None:
    """Take in a changed config and changed prompts, and run until the curriculum stops."""
    if prepared.configured:
        if prepared.configured.source_keys or prepared.configured.replaces_source or job.run.history.n_deferred:
            job.run.journal.discard("rank*")  # shards that were ranked without the prompts that this reopens
        if job.run.history.records and prepared.configured.code != job.run.history.configured.code:
            for step in ("rank", "sample", "measure", "certify"):  # shards that other code has judged
                job.run.journal.discard(f"{step}*")
        job.record(Done(prepared.configured))
    job.warn(*prepared.warnings)
    job.run.parts = prepared.parts  # with the student that has been loaded already
    carry_out(job)  # on the prompts that it began with
    if prepared.reading:
        job.record(Done(*prepared.reading))
    phase_loop(job)
