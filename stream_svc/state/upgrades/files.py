"""The readers of files, from version 1."""

from stream_svc.model.state import State


def nest_line_tails(state: State) -> State:
    files = []
    for file in state["files"]:
        place = dict(file)
        name, format, inode = place.pop("name"), place.pop("format"), place.pop("inode")
        files.append({"name": name, "format": format, "tail": _tail(place, inode)})
    return state | {"files": files}


def nest_log_tail(state: State) -> State:
    """Graph dumps and buffers belong to the same kind of input, and have no tail."""
    if "tail" not in state:
        return state
    rest = dict(state)
    return {"tail": _tail(rest.pop("tail"), rest.pop("inode"))} | rest


def rename_done(state: State) -> State:
    return {"reported": state["done"]}


def _tail(place: State, inode: int | None) -> State:
    """`drained` had another form. Without it, the file is opened once more and found to have nothing new."""
    return {"place": {key: place[key] for key in place if key != "drained"}, "inode": inode, "drained": None}
