"""What ranks, loops and checkpoints all need of torch: devices, agreement, random state and DDP."""
