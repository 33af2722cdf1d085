"""A short cut of benchmarks/chaos_run.py, and coordination at scale."""

from support.chaos import EPOCHS, Chaos


def test_chaos_on_the_cluster_ends_exact(site, undisturbed):
    cluster = site(requeue_wait=10)
    assert Chaos(cluster, ranks=2, seed=2).run(faults=4).total() == 4
    assert cluster.outcome() == undisturbed(2, EPOCHS)
