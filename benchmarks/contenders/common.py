"""The workload that all contenders train. A sleep stands in for the GPU's work, and frozen weights for its size."""

import hashlib
import json
import os
import time

import torch

STEPS = int(os.environ["STEPS"])
PACE = float(os.environ.get("PACE", 0.1))
STATE_BYTES = 400_000_000


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
        self.bulk = torch.nn.ParameterList(torch.ones(STATE_BYTES // 400) for _ in range(100)).requires_grad_(False)

    def forward(self, step):
        """The loss of a step, whose batch depends on the step alone: any contender can resume exactly."""
        rank = torch.distributed.get_rank()
        x = torch.randn(16, 32, generator=torch.Generator().manual_seed(2 * step + rank))
        time.sleep(PACE)
        if rank == 0:
            with open("trace", "a") as trace:
                trace.write(json.dumps({"step": step, "time": time.time()}) + "\n")
        if rank == 1 and os.path.exists("crash"):
            os.remove("crash")
            raise RuntimeError(f"a scheduled crash at step {step}")
        return (self.layers(x) - x.sum(1, keepdim=True)).square().mean()

    def optimizer(self):
        return torch.optim.AdamW(self.layers.parameters())

    def finish(self):
        if torch.distributed.get_rank() == 0:
            with open("done", "w") as done:
                done.write(
                    hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in self.layers.parameters())).hexdigest()
                )
