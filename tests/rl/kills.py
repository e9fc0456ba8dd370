"""Kill a run twenty times at random moments: `python -m tests.rl.kills PRESET RUN KEY=VALUE...`

Each try is a fork of this process, which spares it the seconds that importing torch takes.
"""

import multiprocessing
import random
import signal
import sys
import time

import transformers.models.llama.modeling_llama  # noqa: F401

from foresay.config.loading import parse_overrides
from foresay.rl.train import train
from foresay.rl.trainer import Trainer


def train_and_wait(preset, run, overrides, pipe):
    iterate = Trainer.iterate

    def reporting(*arguments):
        pipe.send(None)
        return iterate(*arguments)

    Trainer.iterate = reporting
    train(preset, run, overrides, resume=True)
    while True:
        pipe.send(None)
        time.sleep(0.1)


def main(preset, run, *assignments):
    context, rng = multiprocessing.get_context("fork"), random.Random(0)
    for _ in range(20):
        ours, theirs = context.Pipe()
        process = context.Process(
            target=train_and_wait, args=(preset, run, parse_overrides(assignments), theirs)
        )
        process.start()
        theirs.close()
        ours.recv()
        began = time.perf_counter()
        ours.recv()
        time.sleep(rng.random() * (time.perf_counter() - began))  # anywhere in an iteration or its writes
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL


if __name__ == "__main__":
    main(*sys.argv[1:])
