"""Whole comparisons, on real clusters and processes."""

import _thread
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import gymnasium as gym
import psutil
import pytest

from sb3_ac_family.cli import main
from sb3_ac_family.compare import ComparisonError, Variant, compare, read_results, store
from sb3_ac_family.compare.running import local
from tests.compare.envs import Probe
from tests.compare.helpers import PACKAGE, ROOT, SMALL, contents, has_ended, plan, script, wait_until

TROUBLED = "lab/Troubled-v2"


def waiting_pid(gate):
    return int(wait_until(gate.read_text))


def listening_hosts(*processes):
    return {link.laddr.ip for one in processes for link in one.net_connections() if link.status == psutil.CONN_LISTEN}


def test_failed_runs_are_shown_and_the_others_go_on(tmp_path, capsys):
    command = ["compare", "--algos", "a2c", "--envs", TROUBLED, "--env-kwargs", "exits:[0]", "raises:[2]", *SMALL[:-1]]
    assert main([*command, "--seeds", "3", "--jobs", "1", "-o", str(tmp_path)]) == 1
    printed = capsys.readouterr()
    assert printed.out.strip() == (tmp_path / "summary.md").read_text().strip()
    assert "a2c, seed 0: The run's process exited with status 7" in printed.out
    assert "a2c, seed 2: RuntimeError: the &lt;motor> stalled" in printed.out
    assert "3/3 runs, 2 failed" in printed.err
    assert set(read_results(tmp_path)["seed"]) == {1}


def test_ctrl_c_loses_nothing_and_later_commands_add_only_what_is_missing(tmp_path, monkeypatch):
    gate, output = tmp_path / "gate", tmp_path / "my results"
    gate.touch()
    words = ["compare", "--algos", "a2c", "--envs", TROUBLED, "--env-kwargs", f"gate:{str(gate)!r}", *SMALL]
    words += ["--seeds", "2", "--jobs", "1", "-o", str(output)]
    with subprocess.Popen(
        [script("sb3-ac"), *words], cwd=ROOT, stderr=subprocess.PIPE, start_new_session=True
    ) as first:
        try:
            trainer = waiting_pid(gate)
            wait_until(lambda: list(output.glob("runs/*/a2c/*_1")))
            assert not listening_hosts(psutil.Process(first.pid), psutil.Process(trainer))
            with pytest.raises(ComparisonError, match="Another command is training"):
                store.lock(output, plan("a2c", env=TROUBLED, env_kwargs={"gate": str(gate)})).__enter__()
            os.killpg(first.pid, signal.SIGINT)  # As a terminal does.
            assert b"Traceback" not in first.communicate(timeout=180)[1]
            assert first.returncode == 130
        finally:
            first.kill()
    wait_until(lambda: has_ended(trainer))
    assert set(read_results(output)["seed"]) == {0}

    gate.unlink()
    stored = contents(output / "runs")

    class FromAScript(Probe):
        def __init__(self, gate):
            super().__init__(pay=0)

    monkeypatch.setitem(gym.registry, "lab/Script-v0", gym.envs.registration.EnvSpec("lab/Script-v0", FromAScript))
    algos, envs = ["a2c", Variant("slow", "npg", {"target_kl": 1e-5})], [TROUBLED, "lab/Script-v0"]
    settings = {"n_timesteps": 40, "evaluations": 2, "eval_episodes": 2, "env_kwargs": {"gate": str(gate)}}
    children = set(psutil.Process().children())
    more = compare(algos, envs, output=output, seeds=3, gym_packages=PACKAGE, jobs=1, **settings)
    assert (more.n_trained, more.failures, len(more.results)) == (11, {}, 12 * 2)
    assert stored.items() <= contents(output / "runs").items()
    assert set(psutil.Process().children()) <= children
    assert json.loads(next(output.rglob("run.json")).read_text())["versions"]["gymnasium"] == gym.__version__

    monkeypatch.delattr(local, "execute")
    assert main(words) == 0


def test_a_run_does_not_read_its_input_and_ends_when_the_command_is_killed(tmp_path):
    """The command has no Dask, as after a plain install."""
    (gate := tmp_path / "gate").touch()
    program = "import sys; sys.modules.update(dask=None, distributed=None); from sb3_ac_family.cli import main; main()"
    words = ["compare", "--algos", "a2c", "--envs", TROUBLED, "--env-kwargs", f"gate:{str(gate)!r}", *SMALL]
    words += ["--first-seed", "1", "--seeds", "1", "-o", str(tmp_path / "out")]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", program, *words], env=environment, stdin=subprocess.PIPE) as command:
        try:
            trainer = waiting_pid(gate)
            assert sys.platform != "linux" or os.readlink(f"/proc/{trainer}/fd/0") == os.devnull
        finally:
            command.kill()
        wait_until(lambda: has_ended(trainer))  # Even while nothing has collected the command's exit status.
    assert not list(tmp_path.glob("sb3-ac-*"))


def test_a_scheduler_without_dask_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ComparisonError, match=r"pip install 'sb3-ac-family\[cluster\]'"):
        compare("a2c", "CartPole-v1", output=tmp_path, scheduler="not an address")


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_the_default_number_of_jobs_keeps_to_a_containers_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(8), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert local.usable_cores(tmp_path) == cores


def test_a_users_cluster_needs_no_shared_disk_survives_a_lost_worker_and_heeds_ctrl_c(tmp_path, monkeypatch):
    gate, here, there = tmp_path / "gate", tmp_path / "here", tmp_path / "there"
    gate.touch()
    for folder in (here, there):
        folder.mkdir()
    monkeypatch.chdir(here)
    (here / "mine.yml").write_text("default:\n  policy: MlpPolicy\n  n_steps: 4\n")
    loopback = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    loopback += ["--scheduler-file", str(tmp_path / "scheduler.json")]

    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())

        def start(*words):
            environment = {**os.environ, "TMPDIR": str(there)}
            process = stack.enter_context(
                subprocess.Popen([script("dask"), *words, *loopback], cwd=there, env=environment)
            )
            stack.callback(process.terminate)

        start("scheduler", "--port", "0")
        start("worker", "--nthreads", "1")  # Under its nanny, a worker is a daemon process.
        address = json.loads(wait_until(lambda: "".join(p.read_text() for p in tmp_path.glob("*.json"))))["address"]

        def kill_the_worker():
            try:
                trainer = waiting_pid(gate)
                psutil.Process(trainer).parent().kill()
                wait_until(lambda: has_ended(trainer))  # A trainer never outlives its parent.
            finally:
                gate.unlink()

        killing = pool.submit(kill_the_worker)
        words = ["compare", "--algos", "a3c", "--conf", "a3c", "mine.yml", "--envs", TROUBLED, *SMALL, "-o", "out"]
        words += ["--env-kwargs", f"gate:{str(gate)!r}", "--first-seed", "1", "--seeds", "1"]
        assert main([*words, "--scheduler", address]) == 0
        killing.result()

        def press_ctrl_c():
            try:
                return waiting_pid(gate)
            finally:
                _thread.interrupt_main()

        gate.touch()
        pressing = pool.submit(press_ctrl_c)
        assert main([*words, "-o", "interrupted", "--scheduler", address]) == 130
        wait_until(lambda: has_ended(pressing.result()) and not list(there.glob("sb3-ac-*")), seconds=30)

    (folder,) = read_results("out")["folder"].unique()
    assert (here / "out" / folder / "lab-Troubled-v2.zip").exists()
    assert not [*there.glob("out"), *there.glob("sb3-ac-*")]
