"""Steps a second with no faults, at the defaults, beside bare torchrun: python benchmarks/throughput.py"""

import statistics

from harness import scratch_project

TRAINING = """
    import os, time, torch, torch.distributed as dist

    def main(cfg=None):
        if cfg is None:
            dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))))
        optimizer, x, steps, log = torch.optim.AdamW(model.parameters()), torch.rand(2048, 256), range(400), dict
        if cfg is not None:
            import hydra_launch
            run = hydra_launch.current()
            run.track(model=model, optimizer=optimizer)
            steps, log = run.steps(steps), run.log
        for step in steps:
            if step == 20:
                began = time.perf_counter()
            loss = model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log(loss=loss)
        if dist.get_rank() == 0:
            print(380 / (time.perf_counter() - began), file=open("rate", "w"), flush=True)
        dist.barrier()

    if __name__ == "__main__":
        main()
        os._exit(0)  # gloo sometimes aborts while the interpreter shuts down
"""

if __name__ == "__main__":
    rates = {"hydra_launch": [], "torchrun": []}
    with scratch_project() as project:
        project.write("training.py", TRAINING)
        for _ in range(5):  # in turns, so that a change in the machine's load falls on both
            project("entry=training:main", "num_gpus=2", "launch.device=cpu")
            rates["hydra_launch"].append(float((project.path / "rate").read_text()))
            project.python(
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr=127.0.0.1",
                "--nproc-per-node=2",
                "training.py",
            )
            rates["torchrun"].append(float((project.path / "rate").read_text()))
    for name, found in rates.items():
        print(f"{name}: {statistics.median(found):.2f} steps a second ({min(found):.2f} to {max(found):.2f})")
    print(f"ratio: {statistics.median(rates['hydra_launch']) / statistics.median(rates['torchrun']):.3f}")
