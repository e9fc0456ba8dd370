"""Several runs in one launch, which spares each its imports: `-m tests.rl.on_two_ranks PRESET FOLDER`

FOLDER/runs.json has each run's overrides. Each rank leaves what it saw of its model in FOLDER/RUN-RANK.json.
"""

import gc
import json
import os
import signal
import sys
import weakref
from pathlib import Path

from foresay.common.stopping import Stopped
from foresay.rl.optimizer import local
from foresay.rl.train import train
from foresay.rl.trainer import Trainer

RANK, ITERATE = os.environ.get("RANK"), Trainer.iterate


def held(module):
    """The share of a module's matrices that is in this rank's memory."""
    matrices = [w for name, w in module.named_parameters() if w.ndim > 1 and "lora_" not in name]
    return sum(local(weight).numel() for weight in matrices) / sum(weight.numel() for weight in matrices)


def watched(preset, run, overrides, stop_at):
    seen = {"passes": 0, "most_whole_layers": 0}

    def iterate(trainer, iteration):
        layers = trainer.policy.network.layers
        models.append(weakref.ref(layers))

        def look(*_):
            seen["passes"] += 1
            seen["most_whole_layers"] = max(
                seen["most_whole_layers"], sum(held(each) == 1 for each in layers)
            )
            if iteration == stop_at and RANK == "1":
                signal.raise_signal(signal.SIGTERM)  # In the middle of a pass.

        with layers[1].input_layernorm.register_forward_hook(look):
            result = ITERATE(trainer, iteration)
        seen["held"] = held(layers)
        gc.collect()
        seen["models"] = len({model() for model in models} - {None})
        return result

    Trainer.iterate = iterate
    try:
        train(preset, run, overrides, resume=True)
    except Stopped as stop:
        seen["exit_code"] = stop.exit_code
    return seen


if __name__ == "__main__":
    models, preset, folder = [], sys.argv[1], Path(sys.argv[2])
    for name, overrides in json.loads((folder / "runs.json").read_text()).items():
        seen = watched(preset, folder / name, overrides, stop_at=2 if name == "stopped" else None)
        (folder / f"{name}-{RANK}.json").write_text(json.dumps(seen))
