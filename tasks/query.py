"""Reads `selected`. Writes `asked`, `traces`, `provenance` and `charges`. This is the only task that spends money."""

from collections.abc import Callable

from prefect import task

from autotune.method.records import Plan
from autotune.protocols import RoundContext
from autotune.sources.paid.generator import collect_batch
from autotune.sources.source import Source
from autotune.steps.output import StepOutput
from autotune.steps.querying import Wanted, summarise_query, write_shard
from autotune.steps.shards import Shards
from autotune.storage import tables
from autotune.storage.ledger import RoundLedger
from autotune.tasks import NO_RESULTS


@task(name="query", **NO_RESULTS)
def query(
    plan: Plan, shards: Shards, source: Source, wanted: Wanted, ledger: RoundLedger, warn: Callable[[str], None]
) -> StepOutput:
    """Get a verified trace for each selected prompt, within the budget."""
    context = RoundContext(
        ledger,
        wanted.latest_model,
        map_shards=lambda chunks: shards.map(write_shard, ((chunk, wanted.latest_model) for chunk in chunks)),
        progress=shards.progress,
        warn=warn,
    )
    collect_batch(source.settings, wanted.budget, context)
    delivery = source.fetch(wanted.prompts, wanted.trace_set, wanted.allowance, context, plan.max_tries)
    charges = [(charge.request, charge.usd, charge.state == "settled", charge.reserved) for charge in ledger.charges()]
    files = tables.traces_tables(delivery.traces) | {
        "asked": tables.asked_table(delivery.asked),
        "charges": tables.from_rows("charges", charges),
    }
    return StepOutput(summarise_query(wanted, source.settings, files, delivery.halt, ledger.usd_left), files)
