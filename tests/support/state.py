"""Loads a part from plain saved state, without a state folder."""

from stream_svc.model.state import as_shape, shape_of


def load_state(part, state):
    part.load(as_shape(state, shape_of(part)))
