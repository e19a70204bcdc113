"""Waits for the kernels that torch has launched. It never imports torch or starts CUDA."""

import contextlib
import sys


def synchronize_cuda() -> None:
    torch = sys.modules.get("torch")
    # A kernel's error is the program's to meet, and CUDA repeats it at the program's next call.
    with contextlib.suppress(Exception):
        if torch is None or not torch.cuda.is_initialized():
            return
        # Waiting would break the capture of a CUDA graph.
        if getattr(torch.cuda, "is_current_stream_capturing", bool)():
            return
        has_context = getattr(getattr(torch, "_C", None), "_cuda_hasPrimaryContext", None)
        if has_context is None:
            torch.cuda.synchronize()
            return
        # On any other device it would make a context, which takes hundreds of MB there.
        for device in filter(has_context, range(torch.cuda.device_count())):
            torch.cuda.synchronize(device)
