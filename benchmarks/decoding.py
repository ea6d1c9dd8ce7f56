"""Time a token of Hugging Face's `generate`, with a static cache and a batch of 1, under `reduce-overhead`.

    python -m benchmarks.decoding [--compilers minifuser inductor eager] [--profile 10]

The model has 8 decoder layers of width 2048, in bf16. A token's time is the difference between a long and a
short generation, over the tokens between them. The compilers share a process, and take turns.
"""

import argparse
import copy
import statistics
import time

import torch
from transformers import CompileConfig, LlamaConfig, LlamaForCausalLM

import minifuser  # noqa: F401  (it registers the backend)
from benchmarks.profiles import Profile

COMPILERS = ("minifuser", "inductor", "eager")
PROMPT, SHORT, LONG, ROUNDS = 32, 16, 144, 5


def generator(model, compiler):
    prompt = torch.arange(PROMPT, device="cuda")[None]
    settings = (
        {"disable_compile": True}
        if compiler == "eager"
        else {"compile_config": CompileConfig(backend=compiler)}
    )

    def generate(tokens):
        found = model.generate(
            prompt, max_new_tokens=tokens, do_sample=False, cache_implementation="static", **settings
        )
        torch.cuda.synchronize()
        return found

    return generate


def seconds(generate, tokens):
    start = time.perf_counter()
    generate(tokens)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--compilers", nargs="+", default=COMPILERS[:2], choices=COMPILERS)
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="list the N slowest kernels")
    options = parser.parse_args()
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    }
    with torch.device("cuda"):
        model = (
            LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, eos_token_id=None, **sizes)).bfloat16().eval()
        )
    generators = {name: generator(copy.deepcopy(model), name) for name in options.compilers}
    first = {name: seconds(generate, LONG) for name, generate in generators.items()}
    times = {name: [] for name in generators}
    for _ in range(1 + ROUNDS):
        for name, generate in generators.items():
            times[name].append((seconds(generate, LONG) - seconds(generate, SHORT)) / (LONG - SHORT))
    print(torch.cuda.get_device_name())
    for name, generate in generators.items():
        print(
            f"{name}: {statistics.median(times[name][1:]) * 1e3:.3f} ms a token; at first {first[name]:.1f} s"
        )
        if options.profile:
            profile = Profile(lambda generate=generate: generate(LONG))
            print(
                f"  {profile.microseconds() / LONG / 1e3:.3f} ms on the device",
                *profile.slowest(options.profile),
                sep="\n",
            )


if __name__ == "__main__":
    main()
