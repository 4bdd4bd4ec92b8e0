"""Ranks as forks of the test's process, which spares them the imports."""

import multiprocessing
import os
import pickle
import socket

import torch as th


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(function, n_ranks=2):
    """What `function(rank)` returns or raises on each rank, or None for one that has died."""
    context, port, ranks = multiprocessing.get_context("fork"), free_port(), []

    def run(rank, pipe):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(n_ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        th.set_num_threads(1)
        try:
            result = function(rank)
        except Exception as error:
            result = error
        pipe.send_bytes(pickle.dumps(result))
        pipe.recv()  # It lives on, so only what it did can have ended the others' waiting.

    for rank in range(n_ranks):
        own, theirs = context.Pipe()
        (process := context.Process(target=run, args=(rank, theirs))).start()
        theirs.close()
        ranks.append((process, own))
    try:
        return [_result(pipe) for _, pipe in ranks]
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()


def results(function, n_ranks=2):
    found = on_ranks(function, n_ranks)
    for error in sorted((own for own in found if isinstance(own, Exception)), key=lambda own: "Rank" in str(own)):
        raise error
    return found


def _result(pipe):
    assert pipe.poll(120), "A rank hangs"
    try:
        return pickle.loads(pipe.recv_bytes())
    except EOFError:
        return None
