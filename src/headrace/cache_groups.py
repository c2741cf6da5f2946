"""The groups that a model's layers fall into, by what they cache. Each group has its own memory and pages.

- full: attention that reads every earlier token. A sequence keeps all its pages.
- window: sliding-window attention. A sequence gives back the pages that are behind the window.
- state: recurrent layers. A page is one whole state, which sums up all the tokens before some position.

The last two are bounded: to go on from some position, they need only a few pages, which are called a tail.
"""

from typing import Literal

from msgspec import Struct

Group = Literal["full", "window", "state"]


class BoundedGroups(Struct, frozen=True):
    """The sizes of the window and state groups. A model without such layers has zeros."""

    window: int = 0  # the tokens that a query sees, with its own
    num_window_pages: int = 0
    num_states: int = 0


def describe_sizes(sizes: dict[Group, int], *, page_size: int, ranks: int) -> str:
    """What the caches of so many ranks hold together, in words, if each has these pages in its groups."""
    units = {
        "full": (page_size, "tokens"),
        "window": (page_size, "sliding-window tokens"),
        "state": (1, "recurrent states"),
    }
    parts = []
    for group, num_pages in sizes.items():
        per_page, unit = units[group]
        parts.append(f"{num_pages * per_page * ranks:,} {unit}")
    return " and ".join(parts)


def pages_to_resume(group: Group, tokens: int, *, page_size: int, window: int) -> range:
    """The logical pages that a group needs in order to compute the token after a sequence's first `tokens`.

    A state counts as the page of the last token that it includes.
    """
    stop = -(-tokens // page_size)
    if group == "window":
        return range(max(tokens - window + 1, 0) // page_size, stop)
    if group == "state":
        return range(max(stop - 1, 0), stop)
    return range(stop)


def most_window_pages(*, page_size: int, window: int) -> int:
    """The most pages that one query's window touches."""
    return -(-(window - 1) // page_size) + 1
