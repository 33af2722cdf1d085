# Works as it is wherever Slurm has a default partition with GPUs.
# `hydra-launch profile NAME` writes one for your site. Any key that docs/clusters.md does not list is an sbatch option.
partition: null
account: null
timeout: null        # a number is hours; or 90m, 2-00:00:00. Null takes the partition's default
cpus_per_task: null  # cores per GPU
mem: null            # per machine, such as 200G
gpu_request: gres    # or gpus-per-node, gpus-per-task, gpus, none
setup: []            # shell lines run before every attempt, such as "module load cuda"
