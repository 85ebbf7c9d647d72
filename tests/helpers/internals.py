"""Test helpers that access the components of an open index."""


def get_supervisor(index):
    """Return the supervisor of an embedded handle, or of a `Server`."""
    return getattr(index, "_transport", index).supervisor


def get_collection(index):
    return get_supervisor(index).collection


def get_ivf_index(index):
    return get_collection(index).index_set.active
