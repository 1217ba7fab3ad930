"""d3rlpy's fit(), with no files written and no progress bar."""

from __future__ import annotations

import d3rlpy
import numpy as np

from .turns import Turns


def main() -> None:
    turns = Turns()
    case, data = turns.case, np.load(turns.data)
    keys = ("observations", "actions", "rewards", "terminations", "truncations")
    dataset = d3rlpy.dataset.MDPDataset(*(data[key] for key in keys))
    encoder = d3rlpy.models.VectorEncoderFactory(hidden_units=list(case.hidden_sizes))
    if case.script == "iql":
        encoders = {f"{name}_encoder_factory": encoder for name in ("actor", "critic", "value")}
        config = d3rlpy.algos.IQLConfig(batch_size=case.batch_size, **encoders)
    else:
        config = d3rlpy.algos.DiscreteBCQConfig(batch_size=case.batch_size, encoder_factory=encoder)
    config.create(device="cpu:0" if turns.device == "cpu" else "cuda:0").fit(
        dataset,
        n_steps=10**8,
        show_progress=False,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        callback=lambda *_: turns.tick(),
    )


if __name__ == "__main__":
    main()
