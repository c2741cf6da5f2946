"""Context parallelism, in which a sequence's pages are dealt out to several ranks.

During decode each rank attends to its own pages, and the results are merged. During prefill a rank gathers the
whole context, one layer at a time, and the ordinary ops run on that.
"""

from headrace import ops
from headrace.messages import Plan
from headrace.parallel.context.decode import localize_decodes
from headrace.parallel.context.prefill import split_prefills
from headrace.parallel.mesh import Mesh


class ContextSplitter:
    """Gives each step its context, and cuts the step down to this rank's part."""

    def __init__(self, mesh: Mesh, rows: ops.RequestTable) -> None:
        self._mesh = mesh
        self._rows = rows
        self._prompt_pages: dict[int, list[int]] = {}  # by row

    def prepare(self, plan: Plan) -> None:
        """Take note of a step's new requests."""
        for request in plan.new_requests:
            self._prompt_pages[request.row] = request.pages

    def localize(self, step: ops.Step) -> ops.Step:
        """For a step that was built on the device. With several context ranks it must hold only decodes."""
        if self._mesh.context.size == 1:
            step.context = ops.WHOLE_CONTEXT
            return step
        return localize_decodes(step, self._mesh, self._rows.page_size)

    def split_prefills(self, plan: Plan) -> ops.Step:
        """Build this rank's step on the host, for a plan without decodes."""
        pages = [self._prompt_pages[row] for row in plan.rows]
        return split_prefills(plan, pages, mesh=self._mesh, rows=self._rows)
