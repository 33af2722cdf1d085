"""Loops made up from parts, stopped and killed anywhere: each is exact, or is marked as not exact."""

import os
import shutil

import pytest

from support import made_up

# For a longer search: LOOPS=308 covers each loader in each shape.
LOOPS = range(int(os.environ.get("FIRST_LOOP", 0)), int(os.environ.get("LOOPS", 28)))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_resume_is_exact_or_says_that_it_is_not(project, ranks):
    shutil.copy(made_up.__file__, project.path)
    loops = [loop for loop in LOOPS if made_up.parts_of(loop)["ranks"] == ranks]
    points = ["-m", f"+loop={','.join(map(str, loops))}", "+disturbed=false,true", f"num_gpus={ranks}"]
    options = ["entry=made_up:main", "launch.device=cpu", "launch.checkpoint_every=2", "launch.max_restarts=2"]
    for command in ([*points, *options, "output_dir=sweep"], ["resume", "sweep"]):
        project.start(*command).communicate(timeout=20 * len(loops))

    outcomes, wrong = {tuple(status["overrides"][:2]): status for status in project.statuses("sweep")}, []
    for loop in loops:
        calm, rough = (outcomes[f"+loop={loop}", f"+disturbed={flag}"] for flag in (False, True))
        is_equal = rough["result"] == calm["result"] is not None
        is_honest = (is_equal and rough["exact"]) or not (rough["exact"] or made_up.must_be_exact(loop))
        if not (is_honest and rough["state"] == "completed" and rough["attempts"] >= 3):
            said = calm["error"] or rough["error"] or rough["not_exact"]
            wrong.append(
                f"{loop}: {list(made_up.parts_of(loop).values())}, equal: {is_equal}, {rough['endings']}: {said}"
            )
    assert loops and not wrong, "\n".join(wrong)
