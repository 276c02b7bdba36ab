"""Draw the file that `layer.py qwen3 --json FILE` wrote: each time as a multiple of the floor."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

results = json.loads(Path(sys.argv[1]).read_bytes())
figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
for axis, mode in zip(axes, ("bf16", "FP8 + activations"), strict=True):
    table = results["qwen3"][mode]
    for colour, name in enumerate(("ours", "ours with LoRA", "vLLM", "transformers")):
        if name in table:
            ratios = [time / floor for time, floor in zip(table[name], table["floor"], strict=True)]
            axis.plot(results["tokens"], ratios, "o-", color=f"C{colour}", label=name)
    axis.axhline(1, color="black", linestyle=":", label="floor")
    axis.set(xscale="log", xlabel="tokens", title=mode, ylim=(0, 4.5))
axes[0].set(ylabel="time over the floor")
axes[0].legend(ncols=3, loc="lower center", fontsize=8)
figure.suptitle(f"One expert layer of Qwen3-30B-A3B, {results['device']}", fontsize=10)
figure.savefig("docs/layer.png", dpi=110)
