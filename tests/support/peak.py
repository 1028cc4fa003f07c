"""The most bytes that Paddle's executor allocates while it trains a one-rank folder, on zeros.

python tests/support/peak.py FOLDER BATCH [STEPS]

Paddle cannot reset that figure, so each measurement takes a process.
"""

import os
import subprocess
import sys
from pathlib import Path


def real_peak(folder, batch, steps):
    command = [sys.executable, __file__, str(folder), str(batch), str(steps)]
    return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])


def measure(folder, batch, steps=3):
    os.environ.update(FLAGS_enable_pir_api="0", OMP_NUM_THREADS="1")
    import numpy as np
    import paddle
    from paddle.base.data_feeder import convert_dtype

    paddle.enable_static()
    main, startup = (
        paddle.static.Program.parse_from_string(Path(folder, f"{name}.pdmodel").read_bytes())
        for name in ("main", "startup")
    )
    feed = {
        variable.name: np.zeros([batch if size < 0 else size for size in variable.shape], convert_dtype(variable.dtype))
        for variable in main.list_vars()
        if variable.desc.need_check_feed()
    }
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(startup)
    for _ in range(steps):
        executor.run(main, feed)
    return paddle.base.core.host_memory_stat_peak_value("Allocated", 0)


if __name__ == "__main__":
    print(measure(sys.argv[1], *map(int, sys.argv[2:])))
