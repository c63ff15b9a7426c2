"""Buying traces, durably and within a budget, against a bare client loop; and a store of a million."""

import asyncio
import json
import multiprocessing
import socket
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

import openai

from autotune.components import Components
from autotune.config.loading import load_config
from autotune.protocols import RoundContext
from autotune.sources.keys import store_key
from autotune.sources.trace_set import TraceSet
from autotune.storage.accounts import account_of
from autotune.storage.ledger import RoundLedger
from autotune.storage.trace_store import TraceStore
from autotune.types import Prompt, Reply
from benchmarks.common import timed

N, CONCURRENCY, TRACE = 3000, 32, "A step of reasoning. " * 40 + "\nAnswer: 1"


def serve(listener: socket.socket) -> None:
    choice = {"index": 0, "message": {"role": "assistant", "content": TRACE}, "finish_reason": "stop"}
    body = json.dumps({"choices": [choice], "usage": {"prompt_tokens": 20, "completion_tokens": 200}})
    response = (
        f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )

    class Instant(asyncio.Protocol):
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            self.transport = transport

        def data_received(self, data: bytes) -> None:
            if data.endswith(b"}"):  # the end of a request's body
                self.transport.write(response)

    async def forever() -> None:
        await (await asyncio.get_running_loop().create_server(Instant, sock=listener)).serve_forever()

    asyncio.run(forever())


async def bare(url: str) -> None:
    todo = iter(range(N))
    async with openai.AsyncOpenAI(api_key="none", base_url=url, max_retries=0) as client:

        async def work() -> None:
            for i in todo:
                await client.chat.completions.create(
                    model="m", messages=[{"role": "user", "content": f"Q{i}"}], max_tokens=512
                )

        await asyncio.gather(*(work() for _ in range(CONCURRENCY)))


def ours(url: str) -> None:
    teacher = {
        "kind": "openai",
        "base_url": url,
        "model": "m",
        "concurrency": CONCURRENCY,
        "usd_per_mtok": {"input": 1, "output": 1},
    }
    sections = {"prompts": {"path": "unused"}, "teacher": teacher, "student": {"kind": "transformer"}}
    config = load_config(sections, ["budget.usd=100"])
    with (
        tempfile.TemporaryDirectory() as home,
        RoundLedger(Path(home), Path(home), account_of("run", Path(home)), "run", 0, 100.0) as ledger,
    ):
        prompts = [Prompt(i, i, f"Q{i}", "1") for i in range(N)]
        delivery = Components(config, {}, None).source.fetch(prompts, TraceSet(), None, RoundContext(ledger, -1, None))
        assert sum(trace.outcome == "kept" for trace in delivery.traces) == len(ledger.charges()) == N


def buying(*_: object) -> list[tuple[str, str]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        server = multiprocessing.get_context("spawn").Process(target=serve, args=[listener], daemon=True)
        server.start()
        pairs = [(timed(lambda: ours(url))[0], timed(lambda: asyncio.run(bare(url)))[0]) for _ in range(5)]
        server.kill()
    rate, bare_rate = (N / statistics.median(seconds) for seconds in zip(*pairs, strict=True))
    return [
        (
            "buying, against a bare `AsyncOpenAI` loop",
            f"{rate / bare_rate:.2f}× ({rate:.0f} and {bare_rate:.0f} requests a second)",
        )
    ]


def store(folder: Path, *_: object) -> list[tuple[str, str]]:
    with closing(TraceStore(folder)) as traces:
        traces.keep([(key, 512, Reply(TRACE)) for key in sorted(map(store_key, range(10**6)))])

    def look_up() -> None:
        with closing(TraceStore(folder)) as traces:
            assert len(traces.find(list(map(store_key, range(1000))), 512)) == 1000

    return [("open a store of a million traces and find 1,000", f"{timed(look_up)[0]:.2f} s")]
