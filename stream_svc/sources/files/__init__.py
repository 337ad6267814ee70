"""The ways of reading files that every input shares.

`names` and `listing` find files and tell when they change. `content` reads a file's head, or all of it.
`whole` waits for a file that is of use only when complete; `tail` and `rotation` follow one that grows.
"""
