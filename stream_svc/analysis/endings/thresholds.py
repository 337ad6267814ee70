"""When a job has stopped."""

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
# More independent faults than this do not strike at once.
MAX_ROOTS = 64
# After a restart, the senders' last word on the attempt before has come within this many windows.
WINDOWS_FOR_LAST_STATES = 2
# A job that lives and does not advance for this long, and for so many steps, is not known to be healthy.
STANDSTILL_S = 30.0
STANDSTILL_STEPS = 10
