"""`hydra-launch drill` on code with a flaw."""

import pytest

FLAWED = """
    import copy, random, time, torch, hydra_launch

    def main(cfg):
        run, model = hydra_launch.current(), torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        ema, noise, scratch = copy.deepcopy(model), torch.Generator(), copy.deepcopy(model)
        state = dict(model=model, optimizer=optimizer, scheduler=scheduler, ema=ema, noise=noise)
        run.track(**{name: value for name, value in state.items() if name != cfg.flaw})
        for epoch in run.epochs(5):
            for _ in run.steps(range(10)):
                x = torch.rand(2, generator=noise) + (cfg.flaw == "kernel") * random.SystemRandom().random() * 1e-3
                loss = model(x).square().sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                ema.weight.data.lerp_(model.weight.data, 0.1)
                run.log(loss=loss, clock=time.time())
            scheduler.step()
            scratch.load_state_dict(model.state_dict())
"""


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("scheduler", ["at step 12: scheduler (StepLR)", "scheduler (StepLR) is not tracked"]),
        ("ema", ["at step 6: ema (Linear)", "ema (Linear) is not tracked"]),
        ("noise", ["at step 6: ", "model", "noise (Generator) is not tracked"]),
        ("kernel", ["nondeterministic", "at step 1: "]),
        ("none", ["PASSED", "differ between any two runs: clock"]),
    ],
)
def test_drill_names_the_step_the_state_and_the_cause(project, flaw, words):
    project.write("flawed.py", FLAWED)
    output = project("drill", "entry=flawed:main", f"+flaw={flaw}", status=0 if flaw == "none" else 1)
    assert all(text in output for text in words), output
    assert not (project.path / "outputs").exists()


def test_drill_of_code_without_run_steps_is_refused(project):
    project.write("job.py", "")
    assert "took 0 steps through run.steps" in project("drill", "--", "job.py", status=2)


SCRIPT = """
    import os, random, sys, torch, hydra_launch
    torch.manual_seed(0)
    run, total, private = hydra_launch.current(), torch.zeros(1), random.Random(0)
    follower = torch.nn.Linear(1, 1)
    run.track(total=total)
    if sys.argv[1] == "accumulating":
        run.track(optimizer=torch.optim.SGD(follower.parameters()))
    if sys.argv[1] == "immortal":
        os.kill = lambda pid, number: None
    ahead = torch.zeros(1)
    noise = private.random if sys.argv[1] == "data" else lambda: 0
    for number in run.steps(run.loader(range(12), 1, collate_fn=lambda batch: batch[0] + noise())):
        total += torch.rand(1) + number + ahead
        ahead = torch.rand(1) * (sys.argv[1] == "ahead")
        follower.bias.data += number * (sys.argv[1] == "data")
        follower(total.clone()).backward()
"""


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("none", "PASSED"),
        ("accumulating", "the stop after step 4 did not take effect"),
        ("immortal", "the kill after step 9 did not take effect"),
        ("ahead", "left in one of: ahead."),
        ("data", "Likely cause: the data"),
    ],
)
def test_drill_is_honest_about_a_script_that_seeds_only_what_it_uses(project, flaw, words):
    project.write("job.py", SCRIPT)
    assert words in project("drill", "--", "job.py", flaw, status=0 if flaw == "none" else 1)
