import common
from torch.nn.parallel import DistributedDataParallel

import hydra_launch


def main(cfg):
    run, net = hydra_launch.current(), common.Net()
    model, optimizer = DistributedDataParallel(net), net.optimizer()
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(range(common.STEPS)):
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
    net.finish()
