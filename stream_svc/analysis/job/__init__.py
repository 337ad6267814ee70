"""Who is in a job: its ranks, senders and attempts."""
