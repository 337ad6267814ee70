"""Finds the files that are being followed after they were renamed, replaced or packed."""

from collections.abc import Mapping

from stream_svc.sources.files.tail import LineTail


def follow_rotation(tails: Mapping[str, LineTail], inodes: Mapping[str, int]) -> dict[str, str | None]:
    """Points each tail at the file in which it goes on. Both arguments are by name, within one folder.

    Returns the name now of each file that is not as it was, or None if it is gone.
    """
    displaced = {name: tail for name, tail in tails.items() if inodes.get(name) != tail.inode}
    names = {inode: name for name, inode in inodes.items()} if displaced else {}
    moves: dict[str, str | None] = {}
    for name, tail in displaced.items():
        target = None if tail.inode is None else names.get(tail.inode)
        # The inode alone proves nothing: that of a deleted file is soon given to a new one.
        if target and tail.is_in(tail.path.with_name(target)):
            moves[name], tail.path = target, tail.path.with_name(target)
    taken = {*moves.values(), *(tails.keys() - displaced.keys())}
    for name in sorted(displaced.keys() - moves.keys()):
        tail, packed = displaced[name], name + ".gz"
        if name in inodes and name not in taken:  # replaced: the tail will tell whether by a longer copy
            moves[name], tail.inode = name, inodes[name]
        elif packed in inodes and packed not in taken:
            moves[name], tail.inode = packed, inodes[packed]
            tail.continue_in(tail.path.with_name(packed))
        else:
            moves[name] = None
        taken.add(moves[name])
    return moves
