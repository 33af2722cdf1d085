"""A short cut of benchmarks/chaos_run.py, and coordination at scale."""

from support.chaos import EPOCHS, SILENCES, Chaos


def test_chaos_on_the_cluster_ends_exact(site, undisturbed):
    cluster = site(requeue_wait=10)
    assert Chaos(cluster, ranks=2, seed=2).run(faults=4).total() == 4
    assert cluster.outcome() == undisturbed(2, EPOCHS)


def test_nodes_that_fall_silent_and_return_leave_the_run_exact(site, undisturbed):
    cluster = site(requeue_wait=10)
    assert Chaos(cluster, ranks=2, seed=3, kinds=SILENCES).run(faults=3).total() == 3
    assert cluster.outcome() == undisturbed(2, EPOCHS)
