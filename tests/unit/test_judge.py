"""How attempts ended, as a table."""

import pytest

from hydra_launch.runs.attempt import Cause, Ending
from hydra_launch.supervisor.judge import Evidence, Fault, JobRecord, judge, judge_abandoned
from support.runs import attempt

BOTH_RETURNED = {"returned_at": {0: 100, 1: 100}}
TOLD = {"notice": Ending(Cause.TIME_LIMIT), "told_at": 99}
PREEMPTED, CANCELLED, REQUEUED = (JobRecord(Ending(c)) for c in (Cause.PREEMPTED, Cause.CANCELLED, Cause.REQUEUED))
NOTHING = JobRecord()


def fault(cause, rank=0, is_victim=False):
    return Fault(Ending(cause, rank=rank), is_victim)


def lost(*nodes):
    return [Ending(Cause.NODE_LOST, node=node) for node in nodes]


@pytest.mark.parametrize(
    ("heard", "record", "cause"),
    [
        (BOTH_RETURNED, NOTHING, Cause.COMPLETED),
        (BOTH_RETURNED | TOLD, NOTHING, Cause.TIME_LIMIT),
        (BOTH_RETURNED | TOLD | {"loops_ended": {0, 1}}, CANCELLED, Cause.COMPLETED),
        (BOTH_RETURNED | TOLD | {"loops_ended": {0}}, NOTHING, Cause.TIME_LIMIT),
        # The signal reached the ranks a moment before it reached the leader, or has yet to.
        (BOTH_RETURNED | TOLD | {"told_at": 100.2}, NOTHING, Cause.TIME_LIMIT),
        (BOTH_RETURNED | {"ended_at": 100.2}, PREEMPTED, Cause.PREEMPTED),
        # They were uploading their logs by then.
        (BOTH_RETURNED | TOLD | {"told_at": 130}, PREEMPTED, Cause.COMPLETED),
        (BOTH_RETURNED | {"ended_at": 130}, PREEMPTED, Cause.COMPLETED),
        (BOTH_RETURNED | {"warned": True, "told_at": 99}, NOTHING, Cause.TIME_LIMIT),
        ({"returned_at": {0: 100}, "faults": [fault(Cause.KILLED, 1)]}, NOTHING, Cause.KILLED),
        ({"faults": [fault(Cause.KILLED)]}, PREEMPTED, Cause.PREEMPTED),
        ({"faults": [fault(Cause.KILLED)]} | TOLD, NOTHING, Cause.TIME_LIMIT),
        ({"faults": [fault(Cause.BAD_GPU)]}, REQUEUED, Cause.BAD_GPU),
        ({"faults": [fault(Cause.BAD_GPU)]}, CANCELLED, Cause.CANCELLED),
        ({"faults": [fault(Cause.EXCEPTION)], "losses": lost("b")}, REQUEUED, Cause.NODE_LOST),
        ({"notice": Ending(Cause.SIGNALLED)}, PREEMPTED, Cause.PREEMPTED),
        ({"notice": Ending(Cause.CANCELLED)}, PREEMPTED, Cause.CANCELLED),
        (TOLD, CANCELLED, Cause.CANCELLED),
        ({}, NOTHING, Cause.SIGNALLED),
    ],
)
def test_cause(heard, record, cause):
    assert judge(Evidence(2, ["a", "b"], **heard), record, earlier=[]).cause is cause


def test_first_rank_to_fail_by_itself_is_blamed():
    faults = [fault(Cause.EXCEPTION, 0, is_victim=True), fault(Cause.KILLED, 2), fault(Cause.EXCEPTION, 1)]
    assert judge(Evidence(3, faults=faults), NOTHING, []).rank == 2
    assert judge(Evidence(3, faults=faults[:1]), NOTHING, []).rank == 0


@pytest.mark.parametrize(
    ("nodes", "silent", "controller_answers", "blamed"),
    [
        ("ab", "b", True, "b"),
        ("ab", "b", False, "a"),
        ("abc", "c", False, "c"),
        ("abc", "cb", True, "a"),
        ("a", "a", False, "a"),
    ],
)
def test_node_that_is_cut_off_is_blamed_even_if_it_is_the_leaders(nodes, silent, controller_answers, blamed):
    record = JobRecord(unreachable=not controller_answers)
    assert judge(Evidence(3, list(nodes), losses=lost(*silent)), record, []).node == blamed


@pytest.mark.parametrize(
    ("earlier", "cause"),
    [
        ([], Cause.MISTAKE),
        ([attempt(training_at=1, ending=Ending(Cause.KILLED))], Cause.EXCEPTION),
        ([attempt(arrived=True, ending=Ending(Cause.PREEMPTED))], Cause.EXCEPTION),
        ([attempt(arrived=False, ending=Ending(Cause.PREEMPTED))], Cause.MISTAKE),
        ([attempt(training_at=1, ending=Ending(Cause.MISTAKE))], Cause.MISTAKE),
    ],
)
def test_what_looks_like_a_mistake_is_none_in_code_that_has_run(earlier, cause):
    assert judge(Evidence(1, faults=[fault(Cause.MISTAKE)]), NOTHING, earlier).cause is cause


def test_abandoned_attempt():
    assert judge_abandoned(attempt(), NOTHING).cause is Cause.VANISHED
    assert judge_abandoned(attempt(), JobRecord(down_node="b")).node == "b"
    assert judge_abandoned(attempt(ending=Ending(Cause.PREEMPTED)), JobRecord(down_node="b")).cause is Cause.PREEMPTED


@pytest.mark.parametrize(
    ("message", "job_id", "earlier_node", "cause"),
    [
        ("CUDA error: uncorrectable ECC error encountered", "7", "a", Cause.BAD_GPU),
        ("CUDA error: unspecified launch failure", "7", "b", Cause.EXCEPTION),
        ("CUDA error: unspecified launch failure", None, "a", Cause.EXCEPTION),
        ("CUDA error: device-side assert triggered", "7", "a", Cause.EXCEPTION),
    ],
)
def test_node_on_which_gpu_errors_keep_coming_is_bad(message, job_id, earlier_node, cause):
    earlier = [attempt(job_id=job_id, ending=Ending(Cause.EXCEPTION, message, node=earlier_node))]
    evidence = Evidence(1, faults=[Fault(Ending(Cause.EXCEPTION, message, node="a"))])
    assert judge(evidence, NOTHING, earlier).cause is cause
