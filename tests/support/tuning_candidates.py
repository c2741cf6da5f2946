"""Runs a kernel with every tile that tuning may choose for it."""

from headrace.backends.triton.tiles.tunable import using_choices, watching_entries


def results_of_every_candidate(run):
    """With the defaults, and then with each other option of every entry that they read."""
    with watching_entries() as entries:
        results = [run()]
    assert entries
    for entry in entries:
        for key in entry.options.keys() - {repr(entry.default)}:
            with using_choices({entry.name: key}):
                results.append(run())
    return results
