"""`auto`'s GPU path on CPU tensors. The kernels and comparisons are real; only the clock is not."""

import shutil

from freqdg.ops import choice, clock, dispatch, probe, verdicts
from freqdg.ops.native import convolution


class Probed:
    def __init__(self, monkeypatch, folder):
        self.folder, self.compared, self.timed = folder, [], []
        self.costs = {"reference": lambda batch: 2, "native": lambda batch: 1, "triton": lambda batch: 1.5}
        compare = probe.Comparer.compare

        def counted(comparer, kernel):
            self.compared.append((kernel.route.op, kernel.backend))
            return compare(comparer, kernel)

        def seconds(call, device, repeats=1):
            case, backend = call.args[0].route, call.args[0].backend
            self.timed.append((case.op, backend))
            return self.costs[backend](case.shapes[0][0])

        monkeypatch.setenv("FREQDG_CACHE", str(folder))
        monkeypatch.setattr(dispatch, "_TRUSTS_CPU", False)
        monkeypatch.setattr(convolution, "is_slow", lambda *_: True)  # on a GPU, backbones keep torch's
        monkeypatch.setattr(probe, "ELEMENTS", 1 << 10)
        monkeypatch.setattr(clock, "seconds", seconds)
        monkeypatch.setattr(probe.Comparer, "compare", counted)
        self.restart()

    def restart(self, keep_disk=True):
        """As if in a new process."""
        for memory in (choice._settled, choice.plans, probe._found, probe._reported, self.compared, self.timed):
            memory.clear()
        verdicts._setting.cache_clear()
        if not keep_disk:
            shutil.rmtree(self.folder)
