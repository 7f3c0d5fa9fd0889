"""Plays many seeds, or one with the worker's log.

.venv/bin/python -m tests.simulation --seeds 100000
.venv/bin/python -m tests.simulation --show 1234
"""

import argparse
import logging
import multiprocessing
import sys
import time
from collections import Counter
from pprint import pprint

from tests.simulation.rules import breaches
from tests.simulation.scenario import draw
from tests.simulation.world import play


def judge(seed):
    world = play(draw(seed))
    counts = Counter(job.failure["code"] if job.failure else job.status for job in world.jobs)
    counts["engines"] = sum(len(host.engines) for host in world.hosts)
    counts["workers"] = len(world.hosts)
    return seed, breaches(world), counts


def show(seed):
    def with_virtual_time(record):
        record.now_s = time.monotonic()
        return True

    logging.basicConfig(level=logging.INFO, format="%(now_s)8.3f %(message).400s", stream=sys.stdout, force=True)
    logging.root.handlers[0].addFilter(with_virtual_time)
    logging.root.handlers[0].addFilter(lambda record: not record.msg.startswith("Memory"))
    pprint(draw(seed), width=200)
    found = judge(seed)[1]
    print(*found, sep="\n")
    return bool(found)


def play_all(seeds, processes):
    logging.disable()
    total, bad_seeds = Counter(), 0
    with multiprocessing.Pool(processes, maxtasksperchild=20) as pool:
        for seed, found, counts in pool.imap(judge, seeds, chunksize=100):
            total += counts
            bad_seeds += bool(found)
            if found:
                print(f"seed {seed}: {found[0]}", flush=True)
    print(f"{len(seeds):,} seeds, of which {bad_seeds} break a rule. {dict(total.most_common())}")
    return bool(bad_seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--processes", type=int, help="default: one for each core")
    parser.add_argument("--show", type=int, metavar="SEED")
    args = parser.parse_args()
    if args.show is not None:
        sys.exit(show(args.show))
    sys.exit(play_all(range(args.first, args.first + args.seeds), args.processes))
