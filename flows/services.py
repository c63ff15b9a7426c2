"""Prefect and the MLflow mirror, started when a run first has work and shared by the runs that follow it."""

from contextlib import ExitStack
from functools import cached_property

from autotune.flows.children import child
from autotune.flows.mirroring import Mirroring
from autotune.flows.prefect_server import embedded_server


class Services(ExitStack):
    def start(self) -> None:
        """Returns before they are ready."""
        assert self.prefect_url
        assert self.mirroring

    @cached_property
    def mirroring(self) -> Mirroring:
        return Mirroring(self.enter_context(child("autotune.flows.mirroring", grace=3)))

    @cached_property
    def prefect_url(self) -> str:
        return self.connect()

    def connect(self, scheduler: bool = False) -> str:
        """To the user's server if their settings name one, and otherwise to one of our own."""
        from prefect import settings

        if not (url := settings.PREFECT_API_URL.value()):
            url = self.enter_context(embedded_server(scheduler=scheduler))
            changes = {settings.PREFECT_API_URL: url, settings.PREFECT_API_REQUEST_TIMEOUT: 180}
            self.enter_context(settings.temporary_settings(changes))
        return url
