"""Our expert kernels against the engines', on five layers: `python benchmarks/experts.py`.

It needs the GPU and an engine. Given files, it sums up reports that `tuner bench --json` made earlier.
"""

import json
import statistics
import subprocess
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

from tuning_tables import Op
from tuning_tables.rivals import engine_in

LAYERS = (
    "--weight 768x2048 --op moe_fp8_block --dims experts=128,top_k=8",
    "--weight 768x2048 --op moe_bf16 --dims experts=128,top_k=8",
    "--weight 256x7168 --op moe_fp8_block --dims experts=256,top_k=8",
    "--weight 384x4096 --op moe_fp8_block --dims experts=128,top_k=8",
    "--weight 7168x4096 --op moe_fp8_tensor_fast --dims experts=8,top_k=2",
)


def main(files: list[str]) -> None:
    commands = ([sys.executable, "-m", "tuner", "bench", "--json", *layer.split()] for layer in LAYERS)
    reports = [Path(file).read_bytes() for file in files] or map(subprocess.check_output, commands)
    ratios = defaultdict(list)
    for case in (case for report in reports for case in json.loads(report)["cases"]):
        groups = [f"{case['op']} N={case['n']} K={case['k']}"]
        if Op(case["op"]).is_fp8:
            groups.append("all FP8")
        for group, rival in product(groups, filter(engine_in, case["ratios"])):
            ratios[group, rival, case["phase"]].append(case["ratios"][rival])
    for (group, rival, phase), each in sorted(ratios.items()):
        print(f"{group}, {phase}, against {rival}: {statistics.geometric_mean(each):.3f}, worst {min(each):.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
