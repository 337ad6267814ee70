"""The thresholds of the verdict, each with its reason. A fraction is a share of the usual time."""

# --- Which steps count
# The share of its kernels or calls that a step may lack. So few lost records only add noise.
MAX_LOST_RECORDS = 0.04
# A step with further calls that is this much longer than its neighbours holds a checkpoint or the like.
INTERRUPTED = 1.5
# Fewer steps cannot show that a difference lasts.
MIN_STEPS = 4
# The present: the steps that a judgement looks back over.
RECENT_STEPS = 64
# Less time than this, in all steps together, is the jitter of an empty trace.
MIN_EVIDENCE_NS = 1_000_000

# --- Like work
# Sound cards differ by up to this much, so an operator within it is "the same".
HEALTHY_SPREAD = 0.03
# An operator is a reference if peers differ on it by no more than this, or 1.5 times as much as on any.
REFERENCE_SPREAD = 0.025
# Nor may its changes from step to step correlate by more than this with those of the most uneven operator.
REFERENCE_CORRELATION = 0.4
# Nor may any rank be faster in it, beyond its other operators, by this logarithm: a third.
ODDLY_FAST = 0.4
# References that hold less of the kernel time, such as the optimizer alone, understate a throttled card.
AMPLE_REFERENCES = 0.3
# A throttled card slows even a memory-bound operator by more than this share of its own slowdown.
LEAST_SLOWED = 0.13
# A slow card slows this share of its operators alike. Load does not.
BROAD = 0.55
# Nor does it spare an operator with this share of the time, as two kinds of load together can.
MAJOR_OPERATOR = 0.12
# Time grows at most with the square of the work, as attention does.
MAX_WORK_EXPONENT = 2.0

# --- A slow rank
# The least excess in kernels or in gaps; in own time, which mixes the two; and over the rank's own past,
# in which the work itself can change.
MIN_EXCESS = 0.032
MIN_OWN_EXCESS = 0.06
MIN_EXCESS_OVER_PAST = 0.10
# A single peer may itself be fast by this much. It adds to the least excess, and less with each further peer.
FEW_PEERS_EXCESS = 0.019
# Below this nobody should be woken, so the confidence is low.
SURE_EXCESS = 0.055
# A burst stands this far above the peers. It takes so many high steps, and this share of all steps, to be no
# accident. One burst counts as two steps at most.
BURST_EXCESS = 0.10
MIN_BURST_STEPS = 3
MIN_BURST_SHARE = 0.12
# In a short profile. Innocent ranks stand 6% above their peers in one real step.
SHORT_STEPS = 7
SHORT_EXCESS = 0.15
# Enough for a rank that is last in most calls, or stands alone above peers that agree.
SHORT_EXCESS_WHEN_LAST = 0.07
# A gap that delays the job by less than this share of its length is a hidden wait,
MIN_DELAY_SHARE = 0.5
# unless it usually differs from its median by no more than this share.
STEADY_GAP = 0.08
# Without kernels the gap is part of own time, and varies with the work.
STEADY_OWN_EXCESS = 0.24
# Delays are alike if the shorter is this share of the longer.
ALIKE = 0.7
# Steps without the fault that close its episode. Noise, or a fault that has come back before, adds to them.
QUIET_STEPS = 5
# Where noise would hide a rank that is this much slower, the job is not known to be healthy.
MUST_SEE_EXCESS = 0.25
# Once others hide this share of the step from a finding's cost, its evidence also has its cost alone.
HIDDEN_COST = 0.01

# --- A rank that sent no data: its share of all waits, and the share of a step that others wait for it.
UNSEEN_SHARE_OF_WAITS = 0.6
UNSEEN_SHARE_OF_STEP = 0.15

# --- A slow stage. The last stage of a healthy job is often a tenth heavier.
STAGE_EXCESS = 0.18

# --- Uneven load, as its cost. The slowest of many sound ranks costs a few percent in any job.
UNEVEN_COST = 0.06
UNEVEN_STEPS = 6
# From this cost it is more than sound cards explain, and goodput counts it even without a finding.
COUNTED_UNEVEN_COST = 0.04
# Some of many ranks pause in any job too. A gap under this share of own time is no pause.
PAUSES_COST = 0.10
MIN_PAUSE = 0.05

# --- A slow link: transfer time over that of like groups or its own past, to raise the finding and to end it.
LINK_RATIO = 1.4
LINK_CLEAR_RATIO = 1.2
# It must also be this many times the usual change from one step to the next.
LINK_JITTERS = 4
# The share of a step. Small calls jitter by more than the ratio, and matter to nobody.
LINK_COST = 0.005
# The time of a smaller call is latency and scheduling, whatever the link.
LINK_BYTES = 64 << 10
# A call without a size may be such a one, or only the wait for an overlapped one, so it must cost more.
UNSIZED_LINK_COST = 0.03

# --- The whole job. Warm-up after a restart takes a few steps, and the data itself drifts by several percent.
SLOWDOWN_EXCESS = 0.15
SLOWDOWN_STEPS = 8
# Steps whose work, or number of kernels and calls, differs by more than this are of another batch size.
LIKE_WORK = 0.12
# Shares of the step from which the report advises on hosts and on transfers.
HOST_ADVICE = 0.15
COMMUNICATION_ADVICE = 0.25

# --- When a job stops
# A stall lasts longer than a slow step, and than a pause of the garbage collector or the file system.
MIN_STALL_S = 7.0
STALL_STEPS = 4
# Progress reaches us once a window at best, and from some sources far less often.
STALL_PAUSES = 1.3
# Start-up and declared phases take minutes. HCCL itself gives up after half an hour.
LONGEST_EXCUSE_S = 1800.0
# A job with no steps is past its start-up after this many calls in a group.
CALLS_OF_START_UP = 32
# Ranks with heartbeats that all fall silent for this long were killed, and do not hang.
KILLED_AFTER_S = 20.0
# More than nodes' clocks disagree by, and less than the 30 s that launchers leave between TERM and KILL.
CLOCK_SKEW_S = 10
# Logs of one failure are written within this time: the longest timeouts in use are an hour or two.
ONE_ENDING_S = 3 * 3600
# Like ranks do about as much work before a call. One that has done under this share has not reached it.
WORK_BEFORE_ARRIVAL = 0.7
# So many consecutive ranks without a recording are a lost node. Fewer can be missing by chance.
SMALLEST_NODE = 4
# A job's files are found and read, and its nodes' sidecars have started, this long after its first data.
TIME_TO_REPORT_S = 60.0
# More independent faults than this do not strike at once.
MAX_ROOTS = 64
# After a restart, the senders' last word on the attempt before has come within this many windows.
WINDOWS_FOR_LAST_STATES = 2
# A job that lives and does not advance for this long, and for so many steps, is not known to be healthy.
STANDSTILL_S = 30.0
STANDSTILL_STEPS = 10
