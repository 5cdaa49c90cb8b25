"""One rank of `yafsdp train`. The launcher starts this module, with the job on standard input."""

import gc
import sys

from yafsdp.launch.process.ranks import init_ranks, supervise


def _main() -> int:
    gc.disable()  # Imports make millions of objects and no garbage.
    # Imported under supervision, so that a rank dies with its launcher even while torch loads.
    from yafsdp.launch.run.job import Job
    from yafsdp.launch.run.train import train

    gc.freeze()  # A rank that paused to scan them again would hold up all the others.
    gc.enable()
    job = Job.from_json(sys.stdin.read())
    return train(job, init_ranks(job.recipe.train.timeout_s))


if __name__ == "__main__":
    supervise(_main)
