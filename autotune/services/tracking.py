"""Prefect and the MLflow mirror, started when a run first has work and shared by the runs that follow it."""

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
