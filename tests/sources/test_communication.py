import json

import pytest
from click.testing import CliRunner

from stream_svc.cli.main import main
from stream_svc.model.activity import TaskClass
from stream_svc.model.communication_kernels import KernelRole, is_library_kernel, parse_extra_kernels, role_of
from stream_svc.model.errors import InputError
from stream_svc.model.ops import Op
from stream_svc.service.analyze import analyze
from stream_svc.sources.kinds import KINDS
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.watcher import Watcher
from tests.support.lines import EPOCH, MS, append, read_all, rows

NAMES = {
    Op.ALL_REDUCE: [
        "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)",
        "void (anonymous namespace)::two_shot_all_reduce_kernel_inplace<c10::BFloat16, 16, 2>(int)",
        "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)",
        "_ZN5aiter26cross_device_reduce_2stageI6__halfLi8EEEvPNS_8RankDataE",
        "void quickreduce::allreduce_prototype_twoshot<__half>(int)",
        "void flashinfer::trtllm_mnnvl_allreduce::oneshotAllreduceFusionKernel<8>(int)",
        "aclnnMatmulAllReduce_MatmulAllReduce_MatmulAllReduce",
        "InplaceMatmulAllReduceAddRmsNorm",
    ],
    Op.ALL_GATHER: ["AllGatherMatmul", "void userbuffers_fp16_sum_inplace_gpu_mc_ag<8>(int)"],
    Op.REDUCE_SCATTER: ["MatmulReduceScatter", "void userbuffers_fp16_sum_inplace_gpu_rr_rs_oop<8>(int)"],
    Op.ALL_TO_ALL: [
        "MoeDistributeDispatchV2",
        "aclnnMoeDistributeCombineV2_MoeDistributeCombineV2_MoeDistributeCombineV2",
        "AlltoAllvGroupedMatMul",
        "DispatchFFNCombine",
        "DispatchGmmCombineDecode",
        "MoeCombineNormal",
        "_ZN7deep_ep12internode_ll8dispatchILb1ELi7168EEEvPvPf",
        "void deep_ep::internode_ll::dispatch<true, false, 6144>(void*)",
        "void deep_ep::elastic::hybrid_combine_impl<8>(void*)",
        "void tensorrt_llm::kernels::moe_alltoall::moeA2ADispatchKernel<8>(int)",
        "c10d::nvshmem_extension::allToAllV(void*, void*)",
    ],
    Op.BARRIER: [
        "c10d::symmetric_memory::barrier_kernel(unsigned int**)",
        "DistributeBarrier",
        "void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)",
    ],
    Op.OTHER: [
        "void deep_ep::internode::notify_dispatch<false, 4>(int const*)",
        "kuserbuffers_pushrecv(int)",
        "nvshmemi_signal_wait_until_on_stream_kernel(unsigned long*)",
    ],
    None: [
        "_Z14softmax_kernelI12AllReduceSumIfEEvPf",
        "triton_poi_fused_all_reduce_mul_kernel_3",
        "void deep_ep::layout::get_dispatch_layout<256, 32, 8>(long const*)",
        "void deep_ep::elastic::combine_reduce_epilogue_impl<8>(void*)",
        "void flashinfer::trtllm_allreduce::rms_norm_kernel<half>(AllReduceParams)",
        "void softmax_kernel<WarpAllReduce<float>>(float*)",
        "block_all_reduce_sum_kernel",
        "small_reduce_kernel",
        "aclnnAll_ReduceAll_ReduceAll",
        "MoeInitRouting",
        "backward and all_reduce",
    ],
}


@pytest.mark.parametrize("op", NAMES)
def test_kernels_are_known_by_name(op):
    assert {name: role_of(name) for name in NAMES[op]} == dict.fromkeys(
        NAMES[op], None if op is None else KernelRole(op)
    )


def test_a_call_that_the_input_lists_is_not_added_again():
    names = ("ncclDevKernel_AllReduce_Sum_f32_RING_LL(x)", "aiv_all_reduce_half", "MatmulAllReduceAicpu")
    assert all(map(is_library_kernel, names))


def test_a_bad_entry_is_refused():
    with pytest.raises(InputError, match="mine=sum"):
        parse_extra_kernels("good, mine=sum")


def write_job(folder, exchange):
    """Rank 2 computes for longer, and the others spend that time in the exchange."""
    for rank in range(4):
        for step in range(12):
            start = EPOCH + step * 100 * MS
            ready, end = start + (90 if rank == 2 else 60) * MS, start + 100 * MS
            events = [
                {"kind": "task", "name": "MatMul", "start_ns": start, "end_ns": ready},
                {"kind": "task", "name": exchange, "start_ns": ready, "end_ns": end},
                {"kind": "step", "step": step, "start_ns": start, "end_ns": end},
            ]
            append(folder / f"{rank}.jsonl", [event | {"rank": rank} for event in events])


def test_ranks_that_wait_in_a_fused_kernel_are_not_busy(tmp_path):
    write_job(tmp_path, "MoeDistributeCombineV2")
    [finding] = analyze([tmp_path]).report.findings
    assert ([culprit.rank for culprit in finding.culprits], finding.cause) == ([2], "device")


def test_a_user_can_name_further_kernels(tmp_path):
    write_job(tmp_path, "void my::Swap<4>()")
    option = ("--communication-kernels", "other, MY::swap=all_to_all")
    report = json.loads(CliRunner().invoke(main, ["analyze", str(tmp_path), "--json", *option]).stdout)
    assert [finding["id"] for finding in report["findings"]] == ["slow_rank/2"]
    assert CliRunner().invoke(main, ["collectives", str(tmp_path), *option]).stdout.count("all_to_all") == 48


def test_the_profilers_totals_lose_the_time_of_fused_kernels(tmp_path):
    kernels = [(1, "MatMul", 0, 40), (1, "MoeDistributeDispatchV2", 30, 70), (2, "MatMul", 100, 40)]
    lines = [f"{step},{name},{EPOCH // 1000 + start},{time}\n" for step, name, start, time in kernels]
    (tmp_path / "kernel_details.csv").write_text(
        "Step Id,Name,Start Time(us),Duration(us)\n" + "".join(lines)
    )
    totals = "Step,Computing,Communication(Not Overlapped),Free\n1,100,0,0\n2,40,0,0\n"
    (tmp_path / "step_trace_time.csv").write_text(totals)
    [activity] = next(Watcher([tmp_path], KINDS, ReadOptions(), live=False).follow()).result.activities
    assert activity.step_totals[["compute_ns", "exposed_ns"]].tolist() == [(40_000, 60_000), (40_000, 0)]


def test_a_real_trace_with_symmetric_memory(shared):
    reading = read_all(shared / "data/traces/symmetric-memory")
    assert sorted(rows(reading, "collectives")["op"]) == [Op.ALL_REDUCE] * 73 + [Op.ALL_GATHER]
    assert (rows(reading, "tasks")["task_class"] == TaskClass.COMMUNICATION).sum() == 74
