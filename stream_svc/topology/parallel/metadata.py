"""What a profile's metadata says about its layout and its communicators."""


def group_hash(communicator_id: str) -> str:
    """The number that stands for a communicator in profiles. It is text because it can exceed 2**63."""
    high = low = 0
    for code in map(ord, communicator_id):
        high = (high * 29 + code) & 0xFFFFFFFF
        low = (low * 131 + code) & 0xFFFFFFFF
    return str(high << 32 | low)
