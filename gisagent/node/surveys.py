"""Waiting for a source's survey, with a timeout."""

from concurrent.futures import Future

from gisagent.model.sighting import SourceStatus, Survey
from gisagent.util.errors import GisagentError
from gisagent.util.threads import finishes


def survey_by(future: Future[Survey], deadline: float, who: str) -> Survey:
    """A source's answer, or the source as down."""
    if not finishes(future, deadline):
        return Survey(SourceStatus("down", f"{who} does not answer"))
    try:
        return future.result()
    except GisagentError as error:
        return Survey(SourceStatus("down", f"{who} failed: {error}"))
