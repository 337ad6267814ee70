from hypothesis import given
from hypothesis import strategies as st

from stream_svc.kernels.instructions import MEMORIES, Access, Instruction, accesses
from stream_svc.kernels.memory import Allocations, bytes_outside, merged

small = st.integers(0, 12)


@given(st.integers(0, 60), small, small, small, st.lists(st.tuples(st.integers(0, 150), st.integers(0, 40))))
def test_bad_bytes_equal_a_count_of_each_byte(address, length, bursts, gap, regions):
    touched = {address + burst * (length + gap) + byte for burst in range(bursts) for byte in range(length)}
    allowed = {start + byte for start, size in regions for byte in range(size)}
    access = Access("GM", False, address, length, bursts, length + gap)
    assert bytes_outside(access, merged(regions)) == len(touched - allowed)


def test_an_aligned_move_pads_and_rounds_only_on_the_chip():
    gm, ub = MEMORIES.index("GM"), MEMORIES.index("UB")
    fields = {"src": 3, "dst": 64, "srcGap": 7, "dstGap": 1, "lenBurst": 60, "nBurst": 3, "dataType": 2}
    fields |= {"leftPaddingNum": 1, "rightPaddingNum": 2}
    assert accesses(Instruction("MOV_ALIGN", fields=fields | {"srcMemType": gm, "dstMemType": ub})) == [
        Access("GM", False, 3, 60, 3, 67),
        Access("UB", True, 64, 96, 3, 128),
    ]
    assert accesses(Instruction("MOV_ALIGN", fields=fields | {"srcMemType": ub, "dstMemType": gm})) == [
        Access("UB", False, 3, 60, 3, 288),
        Access("GM", True, 64, 60, 3, 61),
    ]


def test_memory_is_allocated_while_any_report_of_it_lives():
    allocations = Allocations()
    assert allocations.spans() is None
    for layer, size in (("HAL", 100), ("EXTRA", 40), ("EXTRA", 10)):
        allocations.allocate(layer, 1000, size)
    for layer, left in (("HAL", [(1000, 1040)]), ("EXTRA", [(1000, 1040)]), ("EXTRA", [])):
        allocations.free(layer, 1000)
        assert allocations.spans() == left
