"""The workload as a job that lasts long enough to be disturbed."""

from support.lab import wait_until

TWO_NODES = "num_machines=2"


def finish_exactly(cluster, undisturbed, attempt=2, ranks=2, epochs=40):
    """Lets the run, which has been interrupted, go to its end at full speed."""
    cluster.wait_for_step(1, attempt)
    cluster.slow(False)
    status = cluster.wait()
    assert cluster.outcome() == undisturbed(ranks, epochs)
    wait_until(lambda: not cluster.lab.jobs(), "the queue to empty")
    return status


def submit_slow(cluster, *overrides, **env):
    cluster.slow()
    return cluster.submit("+epochs=40", *overrides, **env)
