# Ray on three machines of your own, reached by SSH. They need Python 3.11, and one file system
# mounted at /mnt/shared. Oarlock is not installed on them: each job brings it along.
#
#   ray up examples/deploy/cluster.yaml
#   ray dashboard examples/deploy/cluster.yaml    # forwards port 8265; leave it running
#   oarlock submit --cpu 4 examples/deploy/train.py /mnt/shared/train
cluster_name: oarlock
auth_mode: token # `ray up` copies your token to the nodes

provider:
  type: local
  head_ip: 192.0.2.10 # yours go here
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu

setup_commands:
  - python3.11 -m venv ~/ray-env
  - ~/ray-env/bin/pip install 'ray[default]==2.61.0' 'numpy>=2.1'
  - grep -q ray-env ~/.bashrc || echo 'export PATH=~/ray-env/bin:$PATH' >> ~/.bashrc

# Without RAY_worker_niceness=0, devices yield to every other process.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_worker_niceness=0 ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
