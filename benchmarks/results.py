"""Train every algorithm beside its SB3 peers with `sb3-ac compare`, and write docs/results.md with its pictures.

    python -m benchmarks.results [GROUP ...] [--only-peers]

Runs are kept in out/results, so a second call trains only what is missing or was made by other code.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.results_page import ROOT, RUNS, Group, publish

SMALL = "learning_starts:1000 batch_size:128 gamma:0.99 'policy_kwargs:dict(net_arch=[64,64])'"
GROUPS = (
    Group(
        "mujoco",
        "MuJoCo",
        "--envs HalfCheetah-v5 Hopper-v5 Walker2d-v5 -n 1000000 --seeds 3 --evaluations 5 --eval-episodes 10",
        peers="--algos trpo ppo --conf ppo benchmarks/ppo_mujoco.yml",
        ours="--algos npg",
        remark="`npg` is at its defaults, which were chosen on these tasks among others, with other seeds. TRPO is on "
        "the zoo's entries for v4. PPO has SB3's defaults, with `normalize`, eight envs and batches of 256. The zoo's "
        "entries for PPO, tuned for each task, take several times as long and were not run. For one run of them on "
        "v3, the zoo reports 5,819 on HalfCheetah, 2,410 on Hopper and 3,479 on Walker2d. On Hopper, TRPO leads at "
        "every evaluation but the last.",
    ),
    Group(
        "classic",
        "Classic control",
        "--envs CartPole-v1 Acrobot-v1 Pendulum-v1 -n 100000 --seeds 5 --evaluations 5 --eval-episodes 10",
        peers="--algos a2c trpo ppo",
        ours="--algos npg reinforce qac ac_lambda a3c",
        remark="The peers run on the zoo's entries, and this package's algorithms at their defaults. A2C's entries, "
        "and PPO's for Acrobot, are meant for 500,000 steps or more.",
    ),
    Group(
        "replay",
        "From replay",
        "--envs Pendulum-v1 -n 14000 --seeds 3 --evaluations 28 --eval-episodes 10",
        peers="--algos ddpg td3 sac "
        + " ".join(f"--variant '{algo}, small' {algo} {SMALL}" for algo in ("ddpg", "td3", "sac")),
        ours="--algos pathwise_pg",
        goal=-200,
        remark="The entries of DDPG and TD3 act at random for 10,000 steps and then train networks of 400×300, and "
        'SAC\'s has 256×256. The "small" rows have 64×64 networks, batches of 128 and 1,000 random steps.',
    ),
    Group(
        "tables",
        "Finite states",
        "--envs FrozenLake-v1 -n 100000 --seeds 5 --evaluations 5 --eval-episodes 100",
        peers="--algos a2c trpo ppo",
        ours="--algos mc mc_es mc_off_policy npg",
        first_seed=2010,  # Seed 2000 had a part in choosing an entry.
        remark="At equal steps the peers do better here. The tables' entries are meant for 500,000 steps or more, "
        "and [come near the optimum](zoo.md#entries) then.",
    ),
)

if __name__ == "__main__":
    names = [group.name for group in GROUPS]
    parser = argparse.ArgumentParser(description="Train the published comparisons and write the results page.")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"train only these of: {', '.join(names)}")
    parser.add_argument("--jobs", default="2")
    parser.add_argument("--only-peers", action="store_true", help="train what no edit of this package outdates")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(names):
        parser.error(f"unknown groups {sorted(unknown)}: choose from {names}")
    for group in GROUPS:
        if group.name in (options.groups or names):
            for command in group.commands()[: 1 if options.only_peers else None]:
                arguments = [*shlex.split(command), "--jobs", options.jobs]
                subprocess.run([Path(sys.executable).with_name("sb3-ac"), *arguments], check=True, cwd=ROOT)
    if not options.only_peers and all((ROOT / RUNS / name).exists() for name in names):
        publish(GROUPS)
