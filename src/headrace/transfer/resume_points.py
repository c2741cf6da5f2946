"""Finds the latest point of a sequence at which the pool has every group's tail."""

from collections.abc import Callable

from headrace.cache_groups import Group
from headrace.transfer.jobs import FindResumePoint

# Those of a group's logical pages that the pool holds.
LookUp = Callable[[Group, range], list[int]]

_FIRST_LOOK_PAGES = 16


class _HeldPages:
    """Looks a group's pages up from the end backwards, twice as far each time.

    A hit then takes few calls, and does not save from eviction the tails of all the earlier turns of a chat.
    """

    def __init__(self, group: Group, look_up: LookUp, pages: range) -> None:
        self._group = group
        self._look_up = look_up
        self._unknown = pages
        self._reach = _FIRST_LOOK_PAGES
        self._held: set[int] = set()

    def first_missing(self, pages: range) -> int | None:
        """Each call must ask for pages that end no later than those of the call before."""
        if pages and pages.start < self._unknown.stop:
            stop = min(pages.stop, self._unknown.stop)
            start = max(min(pages.start, stop - self._reach), self._unknown.start)
            self._held.update(self._look_up(self._group, range(start, stop)))
            self._unknown = range(self._unknown.start, start)
            self._reach *= 2
        return next((page for page in pages if page not in self._held), None)


def latest_resume_point(job: FindResumePoint, groups: list[Group], look_up: LookUp, *, end: int) -> int:
    """The most pages, up to `end`, after which all these groups can resume. Without any, it is the job's `first`."""
    held = {}
    for group in groups:
        earliest = job.tail_pages(group, job.first + 1).start
        held[group] = _HeldPages(group, look_up, range(earliest, end))
    while end > job.first:
        gaps = [held[group].first_missing(job.tail_pages(group, end)) for group in groups]
        missing = [page for page in gaps if page is not None]
        if not missing:
            return end
        end = min(missing)  # Every later point needs that page too.
    return job.first
