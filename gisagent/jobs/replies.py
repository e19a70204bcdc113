"""The reply to `jobs.requests`. It stands apart because a `Report` is slow to import."""

from dataclasses import dataclass

from gisagent.model.report import Report


@dataclass(frozen=True)
class Done:
    """The reply to `Stop`, and a recorder's reply to `Show`."""

    report: Report | None = None
    stopped: bool = False
    # With their series. There are several if the daemon restarted during the job.
    records: tuple[Report, ...] = ()
