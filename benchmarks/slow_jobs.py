"""Real torch jobs, each slow for one known cause: does the report name it?

    python benchmarks/slow_jobs.py [--jobs NAME,...] [--seconds 15] [--output DIR]

It runs them one after the other on torch's GPU 0, which should be idle: about 11 minutes in all.
Jobs that count their own FLOP also check the estimate. Exits 1 if a cause is wrong, or an estimate
is over 10% off. With GISAGENT_SIMULATE=true tiny jobs run on the CPU, which only tries this script.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(SOURCE))

REHEARSAL = os.environ.get("GISAGENT_SIMULATE") == "true"
DEVICE, WIDTH = ("cpu", 64) if REHEARSAL else ("cuda", 4096)
HUNG_SECONDS = 1 if REHEARSAL else 66
# By name: the right bottleneck, and a generator that yields the FLOP of each step, or None.
JOBS = {}


def job(code):
    return lambda steps: JOBS.setdefault(steps.__name__, (code, steps))[1]


def training_step(model, optimizer, batch, flop=None):
    def step():
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
        return flop

    return step


def repeat(step, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        step()


def trainer(torch, dtype, rows=4 * WIDTH, layers=6):
    """A function that takes one step of training, and returns its FLOP."""
    parts = [m for _ in range(layers) for m in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU())]
    model = torch.nn.Sequential(*parts).to(DEVICE, dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randn(rows, WIDTH, device=DEVICE, dtype=dtype, requires_grad=True)
    return training_step(model, optimizer, batch, flop=6 * rows * WIDTH**2 * layers)


def loaded(torch, prepare, workers):
    """Steps of training, each of which waits for one call of ``prepare``."""

    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                prepare()
                yield torch.zeros(1)

    batches = iter(torch.utils.data.DataLoader(Samples(), num_workers=workers))
    step = trainer(torch, torch.bfloat16)
    for _ in batches:
        step()
        yield None


def decode(seconds=0.12):
    end = time.process_time() + seconds
    while time.process_time() < end:
        sum(range(10_000))


@job("compute")
def mlp_bf16(torch):
    yield from iter(trainer(torch, torch.bfloat16), None)


@job("compute")
def transformer(torch):
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 32, 4 * WIDTH, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4).to(DEVICE, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), fused=not REHEARSAL)
    batch = torch.randn(16, WIDTH // 4, WIDTH, device=DEVICE, dtype=torch.bfloat16)
    while True:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        yield None


@job("compute")
def loader_that_keeps_up(torch):
    yield from loaded(torch, lambda: decode(0.03), workers=4)


@job("no_tensor_cores")
def mlp_fp32(torch):
    yield from iter(trainer(torch, torch.float32), None)


@job("memory_bandwidth")
def elementwise(torch):
    values = torch.rand(WIDTH * 16, WIDTH, device=DEVICE)
    while True:
        (values * 0.5 + values).sum().item()
        yield None


@job("input")
def slow_workers(torch):
    yield from loaded(torch, lambda: decode(0.24), workers=2)


@job("waiting")
def slow_reads(torch):
    yield from loaded(torch, lambda: time.sleep(0.24), workers=2)


@job("stalls")
def checkpoints(torch):
    step = trainer(torch, torch.bfloat16)
    while True:
        repeat(step, 4)
        yield None
        with tempfile.TemporaryFile() as file:
            torch.save(torch.zeros(WIDTH, WIDTH), file)
        decode(2.5)


@job("launch")
def tiny_kernels(torch):
    cell = torch.nn.GRUCell(32, 32).to(DEVICE)
    state = inputs = torch.randn(4, 32, device=DEVICE)
    with torch.no_grad():
        while True:
            state = cell(inputs, state)
            yield None


@job("copies")
def copies(torch):
    batch = torch.rand(WIDTH * 16, WIDTH, pin_memory=not REHEARSAL)
    while True:
        batch.to(DEVICE).sum().item()
        yield None


@job("hung")
def spinning_kernel(torch):
    repeat(trainer(torch, torch.bfloat16), 3)
    yield None
    end = time.monotonic() + HUNG_SECONDS
    while time.monotonic() < end and not REHEARSAL:
        torch.cuda._sleep(4 * 10**9)
        torch.cuda.synchronize()


# A second job for each cause, written after the rules were fixed on those above.


def convolutions(torch, dtype, channels=WIDTH // 16, images=WIDTH // 64):
    """A function that takes one step of training a convolutional network."""
    layers = [torch.nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(6)]
    model = torch.nn.Sequential(*layers).to(DEVICE, dtype, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters())
    batch = torch.randn(images, channels, 56, 56, device=DEVICE, dtype=dtype)
    return training_step(model, optimizer, batch)


@job("no_tensor_cores")
def attention_fp32(torch):
    queries, keys, values = torch.randn(3, 8, WIDTH, WIDTH // 4, device=DEVICE)
    while True:
        ((queries @ keys.mT).softmax(-1) @ values).sum().item()
        yield None


@job("memory_bandwidth")
def decoding(torch):
    layers = [
        torch.nn.Linear(4 * WIDTH, 4 * WIDTH, device=DEVICE, dtype=torch.bfloat16)
        for _ in range(16)
    ]
    model = torch.nn.Sequential(*layers)
    token = torch.randn(1, 4 * WIDTH, device=DEVICE, dtype=torch.bfloat16)
    with torch.no_grad():
        while True:
            model(token).argmax().item()
            yield None


@job("input")
def no_workers(torch):
    step = convolutions(torch, torch.float16)
    noise = os.urandom(WIDTH**2 // 16)
    while True:
        zlib.decompress(zlib.compress(noise))
        step()
        yield None


@job("waiting")
def slow_server(torch):
    def serve(connection):
        while connection.recv(1):
            time.sleep(0.05)
            connection.send(b"x")

    ours, theirs = socket.socketpair()
    threading.Thread(target=serve, args=(theirs,), daemon=True).start()
    step = convolutions(torch, torch.bfloat16)
    while True:
        ours.send(b"x")
        ours.recv(1)
        step()
        yield None


@job("stalls")
def pauses_between_epochs(torch):
    step = convolutions(torch, torch.bfloat16)
    for pause in (3, 3, 0):
        repeat(step, 4)
        time.sleep(pause)
    yield None


@job("launch")
def many_small_layers(torch):
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(100))).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    batch = torch.randn(8, 16, device=DEVICE)
    while True:
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        yield None


@job("copies")
def offloading(torch):
    weights = torch.randn(2 * WIDTH, 2 * WIDTH, dtype=torch.bfloat16)
    batch = torch.randn(64, 2 * WIDTH, device=DEVICE, dtype=torch.bfloat16)
    while True:
        on_card = weights.to(DEVICE)
        (batch @ on_card).sum().item()
        weights.copy_(on_card)
        yield None


@job("hung")
def waiting_streams(torch):
    """As a collective does whose partner never comes: blocks on several SMs only wait."""
    repeat(convolutions(torch, torch.bfloat16), 3)
    if not REHEARSAL:
        for stream in [torch.cuda.Stream() for _ in range(16)]:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(HUNG_SECONDS * 2 * 10**9)
        torch.cuda.synchronize()
    yield None


def work(name, seconds):
    """The job itself. Prints its own FLOP/s, or null."""
    import torch

    steps = JOBS[name][1](torch)
    next(steps)
    began, flop = time.monotonic(), 0
    for counted in steps:
        flop += counted or 0
        if time.monotonic() - began > seconds:
            break
    print(json.dumps(flop / (time.monotonic() - began) or None))


def judge(name, seconds, folder):
    import gisagent

    record = [sys.executable, "-m", "gisagent", "job", "run", "--torch", "0", "--id", name]
    command = [*record, "--output", folder, "--", sys.executable, __file__, "--work", name]
    output = subprocess.check_output([*command, "--seconds", str(seconds)], cwd=SOURCE, text=True)
    report, own = gisagent.load(folder, job=name)[-1], json.loads(output)
    found, right = report.runs[-1].bottleneck, JOBS[name][0]
    met = found.code == right
    print(f"{'ok    ' if met else 'MISSED'} {name}: {found.code}, and it is {right}")
    print(f"       {' '.join(found.evidence) or found.message}", flush=True)
    if own:
        ratio = (report.total.estimated_flops_per_second or 0) / own
        met &= (close := abs(ratio - 1) <= 0.1)
        print(f"{'ok    ' if close else 'MISSED'} {name}: {ratio:.1%} of {own / 1e12:.1f} TFLOP/s")
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", default=",".join(JOBS), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=15, help="of each job's work")
    parser.add_argument("--output", help="an empty folder that keeps the records")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options.work, options.seconds)
    if unknown := set(names := options.jobs.split(",")) - JOBS.keys():
        parser.error(f"there is no job {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as spare:
        folder = os.path.abspath(options.output or spare)
        results = [judge(name, options.seconds, folder) for name in names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
