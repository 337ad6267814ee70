"""Logs of our own making, in the shapes that PyTorch, torchrun and CANN give them.

The watchdog's follow public reports: pytorch/pytorch#97066 (2.1), vllm-project/vllm#6042 (2.3),
XPixelGroup/BasicSR#737 (2.5) and OpenRLHF/OpenRLHF#1126 (2.7). torchrun's follow its output in 2.13.
"""

VERSIONS = ("2.1", "2.3", "2.5", "2.7")
PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:31143."
GLOO_TIMEOUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 8000ms for recv"


def progress(steps):
    return "".join(
        f"[2026-03-02 08:{step // 60 % 60:02}:{step % 60:02}] iteration {step:7}/500000 | consumed samples: "
        f"{step * 512} | elapsed time per iteration (ms): 1843.{step % 10} | learning rate: 2.1E-04 | "
        f"lm loss: 2.{step % 977:03}E+00 | grad norm: 0.4{step % 89:02} | number of nan iterations: 0 |\n"
        for step in range(steps)
    )


def _head(version, rank, at):
    stamp = f"E302 {at}.250113044" if version >= "2.5" else "E"
    return f"[rank{rank}]:" * (version > "2.1") + f"[{stamp} ProcessGroupNCCL.cpp:616]"


def _group(version, place, guid):
    if version == "2.3":
        return f"[PG {min(guid, 2)} Rank {place}]"
    return f"[PG ID {min(guid, 2)} PG GUID {guid}{'' if guid else '(default_pg)'} Rank {place}]"


def timeout(version, rank, *, seq=812, op="ALLREDUCE", elements=4096, guid=0, place=None, at="09:10:00"):
    place, head = rank if place is None else place, _head(version, rank, at)
    sizes = f"NumelIn={elements}, NumelOut={elements}, " * (version > "2.1")
    caught = (
        f"[Rank {place}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, "
        f"{sizes}Timeout(ms)=600000) ran for 6000{rank % 90 + 10} milliseconds before timing out."
    )
    if version == "2.1":
        return f"{head} {caught}\n  what():  NCCL watchdog thread terminated with exception: {caught}\n"
    counts = f"{seq}, last enqueued NCCL work: {seq + 2}, last completed NCCL work: {seq - 1}."
    status = {
        "2.3": f"Timeout at NCCL work: {counts}",
        "2.5": f"Exception (either an error or timeout) detected by watchdog at work: {counts}",
        "2.7": f" failure detected by watchdog at work sequence id: {seq} PG status: "
        f"last enqueued work: {seq + 2}, last completed work: {seq - 1}",
    }[version]
    group = _group(version, place, guid)
    last = f"{group} Process group watchdog thread terminated with exception: {caught}"
    return f"{head} {caught}\n{head} {group} {status}\n{head} {last}\n  what():  {last}\n"


def dump_signal(rank, source, *, launched, completed):
    return (
        f"{_head('2.7', rank, '09:10:01')} {_group('2.7', rank, 0)} Received a dump signal due to a "
        f"collective timeout from  rank {source} and we will try our best to dump the debug info. Last "
        f"enqueued NCCL work: {launched}, last completed NCCL work: {completed}.This is most likely\n"
    )


def traceback(rank, error):
    lines = [
        "Traceback (most recent call last):",
        '  File "/w/train.py", line 41, in step',
        "    go()",
        error,
    ]
    return "".join(("" if rank is None else f"[rank{rank}]: ") + line + "\n" for line in lines)


def torchrun_end(codes, *, signalled=(), host="node0", table=True):
    """`codes` is by rank, the first failure first."""
    head = "0302 09:10:03.250000 77 torch/distributed/elastic/multiprocessing/api.py:897]"
    (first, code), *_ = codes.items()
    text = "".join(f"W{head} Sending process {100 + rank} closing signal SIGTERM\n" for rank in signalled)
    text += (
        f"E{head} failed (exitcode: {code}) local_rank: {first % 8} (pid: {100 + first}) of binary: python\n"
    )
    rows = [
        f"[{rank}]:\n  time      : 2026-03-02_09:10:03\n  host      : {host}\n"
        f"  rank      : {rank} (local_rank: {rank % 8})\n  exitcode  : {code} (pid: {100 + rank})\n"
        "  error_file: <N/A>\n  traceback : To enable traceback see: the manual\n"
        for rank, code in codes.items()
    ]
    failed = traceback(None, "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
    listed = f"train.py FAILED\nFailures:\n{''.join(rows[1:])}Root Cause (first observed failure):\n{rows[0]}"
    return text + (failed + listed) * table


def plog_start(pid, communicators, *, device, day=1):
    """`communicators` has the process's place and the size, by identifier."""
    return "".join(
        f"[INFO] HCCL({pid},python3):2026-03-0{day}-08:00:01.100.200 [topoinfo_detect.cc:208][{pid}]"
        f"[HCCL_TRACE]SetupAgent rankNum[{size}], rank[{place}], rootInfo identifier[{name}], "
        f"server[10.0.0.{pid // 100}%eth0], logicDevId[0], phydevId[{device}], deviceIp[10.1.0.1]\n"
        for name, (place, size) in communicators.items()
    )


def plog_timeout(pid, communicator, peer, *, day=1):
    head = (
        f"[ERROR] HCCL({pid},python3):2026-03-0{day}-09:40:00.100.200 [task_exception_handler.cc:452][{pid}]"
    )
    head += "[TaskExceptionHandler][Callback]Task run failed,"
    return (
        f"{head} base information is streamID:[3], taskID[9], taskType[Notify Wait], "
        f"tag[AllGather_{communicator}].\n"
        f"{head} para information is notify id:[0x48], stage:[ffffffff], remote rank:[{peer}].\n"
    )
