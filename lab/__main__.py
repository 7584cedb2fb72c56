"""The fault lab: `make lab`."""

import argparse
import random
import sys
from pathlib import Path

from lab import alerts, confusion, incident, predictions, replays
from lab.record import record
from lab.sim import recording as simulator

parser = argparse.ArgumentParser(prog="make lab ARGS=", description=__doc__)
parts = ("faults", "sim", "judge", "predictions", "advice", "replays", "alerts", "incident")
parser.add_argument("part", nargs="?", default="faults", choices=parts)
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a fresh one")
parser.add_argument("--seeds", type=int, default=1, help="how many, on one start of each real engine")
parser.add_argument("--only", nargs="+", default=(), metavar="NAME", help="these scenarios, engines or suites")
parser.add_argument("--out", type=Path, help="default: build/lab/PART-SEED; `judge` scores that folder again")
args = parser.parse_args()
out = (args.out or Path("build/lab", f"{args.part}-{args.seed}")).absolute()
timed = args.part not in ("sim", "judge")
print(f"Seed {args.seed}, in {out}." + " Leave the machine alone meanwhile." * timed, flush=True)

if args.part == "faults":
    record(out, args.seed, args.only, args.seeds)
if args.part == "sim":
    simulator.record(out, args.seed, args.only)
checks = {
    "predictions": lambda: predictions.check_predictions(out),
    "advice": lambda: predictions.check_advice(out, args.seed),
    "replays": lambda: replays.check(out, args.seed, args.only),
    "incident": lambda: incident.check_incidents(out, args.seed, args.seeds, args.only),
    "alerts": lambda: alerts.check_alerts(out, args.seed, args.only),
}
sys.exit(0 if checks.get(args.part, lambda: confusion.judge(out))() else 1)
