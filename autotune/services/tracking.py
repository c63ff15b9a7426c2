"""Prefect and the MLflow mirror, started when a run first has work and shared by the runs that follow it."""

import os
import threading
from contextlib import ExitStack

from autotune.services.child_process import child_process
from autotune.services.mirror_process import MirrorProcess
from autotune.services.prefect_server import embedded_server, wait_for_answer


class Tracking(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._mirror: MirrorProcess | None = None
        self._waiting: threading.Thread | None = None  # for our own Prefect server

    def start(self) -> None:
        """Returns before they are ready."""
        self.connect_prefect()
        self.mirror()

    def is_prefect_up(self) -> bool:
        """False only while our own server is starting. One that has failed to is for the flow to report."""
        return not (self._waiting and self._waiting.is_alive())

    def mirror(self) -> MirrorProcess:
        if self._mirror is None:
            self._mirror = MirrorProcess(self.enter_context(child_process(MirrorProcess.__module__, grace=3)))
        return self._mirror

    def connect_prefect(self, scheduler: bool = False) -> str:
        """To the server of the flow that calls us, or the one that the user's settings name, or else to our own."""
        from prefect import get_client, runtime, settings

        _bypass_proxy_for_loopback()
        if url := settings.PREFECT_API_URL.value():
            return url
        if runtime.flow_run.id:  # on Prefect's temporary server, which no setting names
            return str(get_client(sync_client=True).api_url)
        url = self.enter_context(embedded_server(scheduler=scheduler))
        self._waiting = threading.Thread(target=wait_for_answer, args=(url,), daemon=True)
        self._waiting.start()
        changes = {settings.PREFECT_API_URL: url, settings.PREFECT_API_REQUEST_TIMEOUT: 180}
        self.enter_context(settings.temporary_settings(changes))
        return url


def _bypass_proxy_for_loopback() -> None:
    """Prefect's client would send even these requests to `http_proxy`."""
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        hosts = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "").split(",")
        hosts = list(filter(None, dict.fromkeys([*hosts, "127.0.0.1", "localhost"])))
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if "*" in hosts else ",".join(hosts)))
