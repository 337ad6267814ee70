"""Why a job has stopped: follow the waits to the root, whether the ranks are alive, timed out or gone."""
