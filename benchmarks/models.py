"""Training steps (bf16 autocast, with a compiled AdamW) in eager, Inductor and minifuser.

    python -m benchmarks.models [gpt2 resnet ...] [--compilers minifuser eager] [--jobs 1]

Each model and compiler has a process of its own, with empty caches. Up to --jobs of them compile at once,
which slows all alike; --jobs 1 gives the times of an idle machine. Then they are timed one after the other.
"device" is the sum of a step's kernel times, and "fusable" the part of it outside matrix products,
convolutions and attention.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

MODELS = (
    "segformer",
    "unet",
    "resnet",
    "convnext",
    "llama",
    "gpt2",
    "bert",
    "dit",
)  # slowest to compile first
COMPILERS = ("inductor", "minifuser", "eager")
CACHES = ("MINIFUSER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
LIBRARY_WORDS = "gemm|nvjet|cutlass|cublas|cudnn|xmma|conv|[wd]grad|flash|fmha|splitk|nchwToNhwc|nhwcToNchw"
LIBRARY = f"(?i)^(?!minifuser|triton).*({LIBRARY_WORDS})"
WARM_UP_STEPS, ROUNDS, STEPS_A_ROUND = 3, 5, 4


class Trainer:
    def __init__(self, name, compiler, options):
        import torch  # only after the worker has set the cache directories

        import minifuser  # noqa: F401  (it registers the backend)
        from benchmarks import networks

        self.torch, self.on_gpu = torch, options.device == "cuda"
        self.model, inputs = networks.build(name, options.device, options.tiny, options.layers)

        def loss():
            with torch.autocast(options.device, torch.bfloat16):
                return self.model(**inputs)["loss"]

        def compiled(function):
            return function if compiler == "eager" else torch.compile(function, backend=compiler)

        optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, foreach=True)
        start = time.perf_counter()
        self.loss, self.update = compiled(loss), compiled(optimizer.step)
        self.wrapping_seconds = time.perf_counter() - start  # torch.compile imports Inductor here

    def step(self):
        self.model.zero_grad()
        loss = self.loss()
        loss.backward()
        self.update()
        return loss.detach()

    def seconds(self, steps):
        """For each step: until the host is done, and until the device is."""
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        queued = time.perf_counter()
        if self.on_gpu:
            self.torch.cuda.synchronize()
        return (queued - start) / steps, (time.perf_counter() - start) / steps

    def first_step(self):
        start = time.process_time()
        seconds = self.seconds(1)[1]
        busy = time.process_time() - start
        self.model.zero_grad()
        self.torch.cuda.empty_cache()  # for the others
        return {"first step, s": seconds, "wrapping, s": self.wrapping_seconds, "busy, s": busy}

    def counts(self):
        import minifuser

        return vars(minifuser.stats())

    def measure(self):
        self.seconds(WARM_UP_STEPS)
        if self.on_gpu:
            self.torch.cuda.reset_peak_memory_stats()
        results = {
            "step, ms": 1e3 * statistics.median(self.seconds(STEPS_A_ROUND)[1] for _ in range(ROUNDS)),
            "host, ms": 1e3 * statistics.median(self.seconds(1)[0] for _ in range(ROUNDS)),
            "peak, MiB": self.torch.cuda.max_memory_allocated() / 2**20 if self.on_gpu else float("nan"),
            "loss": self.step().item(),
        }
        self.torch.cuda.empty_cache()
        return results

    def profile(self):
        """It comes last, since the profiler slows the host for good."""
        from benchmarks.profiles import Profile

        profile = Profile(self.step, "cuda" if self.on_gpu else "cpu")
        times = {
            "device, ms": profile.microseconds() / 1e3,
            "fusable, ms": profile.microseconds(LIBRARY) / 1e3,
        }
        return times | {"profile": profile.slowest(None)}


def serve(connection, name, compiler, options, cache):
    os.environ.update(dict.fromkeys(CACHES, cache))
    try:
        trainer = Trainer(name, compiler, options)
        while request := connection.recv():
            connection.send(getattr(trainer, request)())
    except Exception:
        connection.send({"error": traceback.format_exc()})


class Worker:
    def __init__(self, name, compiler, options, caches):
        self.name, self.compiler, self.results = name, compiler, {}
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        cache = os.path.join(caches, f"{name}-{compiler}")
        self.process = context.Process(target=serve, args=(theirs, name, compiler, options, cache))
        self.process.start()
        theirs.close()

    def ask(self, request):
        if "error" in self.results:
            return
        with contextlib.suppress(OSError):  # it failed while it started, and has left the reason
            self.connection.send(request)
        try:
            self.results |= self.connection.recv() if request else {}
        except (EOFError, OSError):
            self.results["error"] = "the process died"
        if "error" in self.results:
            print(f"{self.name}, {self.compiler}: {self.results['error']}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--compilers", nargs="+", default=COMPILERS, choices=COMPILERS)
    parser.add_argument("--jobs", type=int, default=max(1, os.cpu_count() * 3 // 8))
    parser.add_argument("--layers", type=int, default=6, help="of each transformer")
    parser.add_argument(
        "--profile", type=int, default=0, metavar="N", help="list each run's N slowest kernels"
    )
    parser.add_argument("--tiny", action="store_true", help="the sizes of the tests")
    parser.add_argument("--device", default="cuda", help="cpu needs MINIFUSER_EMULATE=1, and --tiny")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no model named {', '.join(unknown)}")

    columns = {
        "step, ms": ".2f",
        "host, ms": ".2f",
        "device, ms": ".2f",
        "fusable, ms": ".2f",
        "peak, MiB": ".0f",
        "first step, s": ".1f",
        "loss": ".3f",
    }
    with tempfile.TemporaryDirectory() as caches:
        workers = [
            Worker(name, each, options, caches) for each in options.compilers for name in options.models
        ]
        with ThreadPoolExecutor(options.jobs) as pool:
            list(pool.map(lambda worker: worker.ask("first_step"), workers))
        print(f"{'':<20}" + "".join(f"{column:>15}" for column in columns))
        for worker in sorted(workers, key=lambda worker: worker.name):
            for request in ["measure", "profile", None]:
                worker.ask(request)
            cells = (format(worker.results.get(name, float("nan")), spec) for name, spec in columns.items())
            print(
                f"{worker.name:<10}{worker.compiler:<10}" + "".join(f"{cell:>15}" for cell in cells),
                flush=True,
            )
            print(
                *worker.results.get("profile", [])[: options.profile],
                sep="\n",
                end="\n" * bool(options.profile),
            )
        for worker in workers:
            worker.process.join()
    return any("error" in worker.results for worker in workers)


if __name__ == "__main__":
    raise SystemExit(main())
