"""The embedded Prefect server. Prefect's own temporary one is orphaned when its parent is killed."""

import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from importlib import metadata
from urllib.parse import urlsplit

import filelock

from autotune.errors import InputError
from autotune.homes import home
from autotune.services.child_process import child_process
from autotune.services.private_api import migrate_prefect_database, prefect_server_app


@contextmanager
def embedded_server(port: int = 0, scheduler: bool = False, ui: bool = False) -> Iterator[str]:
    """Yields its URL at once: the socket is ours, so requests queue while the server starts."""
    with ExitStack() as stack:
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another.") from None
        with listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            role = "scheduler" if scheduler else "ui" if ui else "ephemeral"
            settings = {
                "PREFECT_HOME": str(home() / "prefect"),
                "PREFECT_UI_ENABLED": str(ui),
                "PREFECT_UI_API_URL": url,
                "PREFECT_UI_STATIC_DIRECTORY": str(home() / "prefect" / "ui"),
                "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
                "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": url.removesuffix("/api"),
                "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
                "PREFECT_API_DATABASE_MIGRATE_ON_START": "false",
                "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",  # less is rounded to 0, and spins
                "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
                "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "2",
            }
            stack.enter_context(
                child_process(__name__, str(listener.fileno()), role, env=settings, pass_fds=[listener.fileno()])
            )
        yield url


def wait_for_answer(url: str) -> None:
    """Returns when the server has started, or has ended."""
    address = urlsplit(url)
    with suppress(OSError, HTTPException), closing(HTTPConnection(address.netloc, timeout=180)) as connection:
        connection.request("GET", f"{address.path}/health")
        connection.getresponse()


def _migrate() -> None:
    """Under a lock, since two at once can ruin the store. One that was killed while being made is made again."""
    import asyncio

    (folder := home() / "prefect").mkdir(exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        if not any(folder.glob("migrated-*")):
            for unfinished in folder.glob("prefect.db*"):
                unfinished.unlink()
        stamp = folder / f"migrated-{metadata.version('prefect')}"
        if not stamp.exists() or not (folder / "prefect.db").exists():
            asyncio.run(migrate_prefect_database())
            stamp.touch()


def main() -> None:
    import gc

    gc.disable()  # start-up makes millions of objects and frees none

    def end_with_parent() -> None:
        sys.stdin.read()
        os._exit(0)  # SQLite has everything that was acknowledged

    threading.Thread(target=end_with_parent, daemon=True).start()
    sys.stdout = sys.stderr
    import uvicorn

    _migrate()
    app = prefect_server_app(ephemeral=sys.argv[2] == "ephemeral", webserver_only=sys.argv[2] == "ui")
    gc.freeze()
    gc.enable()
    os.nice(10)  # torch's threads wait for each other, so one that is kept from its core stalls them all
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600))
    server.run(sockets=[socket.socket(fileno=int(sys.argv[1]))])
