"""GPUs for a CPU-only torch: real numbers, with CUDA's rules on where and when a tensor is used.

A tensor is "on a GPU" when its storage carries a mark. These raise, as CUDA would: mixed devices,
`.numpy()`, use in a forked child, a wait during a graph's capture, and a full card. So does what
CUDA would get silently wrong: reading what another stream, or a copy to the host, may still be
writing. Convolutions and norms round to float16 under autocast. It knows nothing of cuDNN's
kernels, their workspace or speed.

`install()` patches torch for good, so call it only in a test that is marked `@in_own_process`.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import sys
import threading
import weakref
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_HALVED = {torch.conv3d, torch.conv_transpose3d, functional.linear}
_NORMS = {functional.instance_norm, functional.batch_norm, functional.avg_pool3d}
_WAITING = {
    *("item", "tolist", "__bool__", "__float__", "__int__", "__index__"),
    *("nonzero", "unique", "bincount", "masked_select"),
}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__ior__", "__iand__"}
_HARMLESS = {"_parse_to", "device", "_has_compatible_shallow_copy_type"}


@dataclass
class State:
    """What the cards have done, and how large they are."""

    # In bytes, by card.
    limit: dict = field(default_factory=dict)
    used: Counter = field(default_factory=Counter)
    peak: Counter = field(default_factory=Counter)
    # Convolutions, by card and data type.
    work: Counter = field(default_factory=Counter)
    # Waits that spin on a core, by the line of segrely. A blocking event's do not.
    waits: Counter = field(default_factory=Counter)
    # Lines that freed memory which a second stream was still using, without `record_stream`.
    early_frees: Counter = field(default_factory=Counter)
    replays: int = 0
    pid: int | None = None


state = State()
_here, _lock = threading.local(), threading.RLock()
# A clock counts, for each stream, the operations that are sure to be over. This is the host's.
_finished = Counter()
_streams, _default_streams = [], {}


def in_own_process(test):
    """Run a test in a new process. Its arguments must pickle, and its asserts say their values."""

    @functools.wraps(test)
    def run(**arguments):
        # Forked from a server that has only imported, which spares each test those seconds.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["segrely.app.pipeline.study", "tests.model.stock"])
        with ProcessPoolExecutor(1, context) as pool:
            pool.submit(_run_test, test.__module__, test.__name__, arguments).result()

    return run


def _run_test(module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    assert not state.early_frees, f"freed while another stream used it: {state.early_frees}"


def install(cards=1):
    """Give this process that many GPUs, and return their `State`."""
    state.pid, run, autocast = os.getpid(), threading.Thread.run, torch.autocast
    _default_streams.update({card: Stream(card) for card in range(cards)})

    def run_with_mode(thread):
        with _Mode():
            run(thread)

    def autocast_on(device_type, dtype=None, enabled=True, **others):
        if device_type == "cuda":
            return _setting("autocast", enabled)
        return autocast(device_type, dtype, enabled, **others)

    def reset_peak(device):
        state.peak[_index(device)] = state.used[_index(device)]

    threading.Thread.run, torch.autocast, torch.Generator = run_with_mode, autocast_on, _Generator
    torch.Tensor.record_stream = _record_stream
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: cards,
        _lazy_init=lambda: None,
        empty_cache=lambda: None,
        synchronize=_synchronize,
        device=_selecting,
        current_device=_current_card,
        get_device_name=lambda *_: "a pretended GPU",
        get_device_properties=lambda *_: SimpleNamespace(major=9, total_memory=80e9),
        reset_peak_memory_stats=reset_peak,
        max_memory_reserved=lambda device: state.peak[_index(device)],
        Event=Event,
        Stream=Stream,
        current_stream=_current_stream,
        default_stream=lambda device=None: _default_streams[_card_or_current(device)],
        stream=_on_stream,
        graph_pool_handle=_Pool,
        CUDAGraph=_Graph,
        graph=_capturing,
    )
    _Mode().__enter__()
    return state


# Cards, and what each thread has selected.


def _index(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return None
    return _current_card() if device.index is None else device.index


def _current_card():
    return getattr(_here, "card", None) or 0


def _card_or_current(device):
    return _current_card() if device is None else _index(device)


def _selecting(device):
    if device is None or (isinstance(device, int) and device < 0):
        return contextlib.nullcontext()
    if (card := _index(device)) is None:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return _setting("card", card)


@contextlib.contextmanager
def _setting(name, value):
    before = getattr(_here, name, None)
    setattr(_here, name, value)
    try:
        yield
    finally:
        setattr(_here, name, before)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def _line():
    """The innermost line of segrely that is running."""
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("segrely."):
        frame = frame.f_back
    return frame and f"{frame.f_globals['__name__']}:{frame.f_lineno}"


# Streams and events. All work is done at once, and the clocks say what a real card would promise.


class Stream:
    """A queue of work on one card."""

    def __init__(self, device=None, priority=0):
        self.card, self.clock = _card_or_current(device), Counter()
        self.device = torch.device("cuda", self.card)
        _streams.append(self)

    def wait_event(self, event):
        _advance(self.clock, event.clock)

    def wait_stream(self, stream):
        _advance(self.clock, stream.clock)

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def synchronize(self):
        _wait(self.clock)


class Event:
    """A point in a stream's work."""

    def __init__(self, enable_timing=False, blocking=False):
        self._blocking, self.clock = blocking, Counter()

    def record(self, stream=None):
        with _lock:
            self.clock = (stream or _current_stream()).clock.copy()

    def wait(self, stream=None):
        (stream or _current_stream()).wait_event(self)

    def synchronize(self):
        _wait(self.clock, spins=not self._blocking)


def _current_stream(device=None):
    card = _card_or_current(device)
    return getattr(_here, f"stream{card}", None) or _default_streams[card]


@contextlib.contextmanager
def _on_stream(stream):
    if stream is None:
        yield
        return
    with _setting("card", stream.card), _setting(f"stream{stream.card}", stream):
        yield


def _advance(clock, other):
    with _lock:
        clock |= other


def _is_over(stream, tick, seen_from):
    return tick <= _finished[stream] or (seen_from is not None and tick <= seen_from.clock[stream])


def _wait(clock, spins=True):
    if getattr(_here, "graph", None):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    if spins:
        state.waits[_line()] += 1
    _advance(_finished, clock)


def _synchronize(device=None):
    card, clock = _card_or_current(device), Counter()
    for stream in (each for each in _streams if each.card == card):
        _advance(clock, stream.clock)
    _wait(clock)


def _require_written(tensors, stream):
    """Stop unless the last writes to these are over for `stream`, which is None for the host."""
    for tensor in tensors:
        written = getattr(tensor.untyped_storage(), "written", None)
        if written and not _is_over(*written, stream):
            raise RuntimeError("A race: no wait orders this after the stream that wrote its input.")


def _queue(stream, read, written):
    """Note one operation of `stream`."""
    with _lock:
        _require_written(read, stream)
        stream.clock[stream] += 1
        for tensor in written:
            tensor.untyped_storage().written = stream, stream.clock[stream]
        for block in filter(None, map(_block_of, read)):
            block.last_uses[stream] = stream.clock[stream]


# Memory.


class _Block:
    """A card's memory. Once freed, it goes to the next tensor of the stream that took it."""

    def __init__(self, card, size):
        self.card, self._size, self._owner = card, size, _current_stream(card)
        self.last_uses, self.recorded = {}, set()
        with _lock:
            if state.used[card] + size > state.limit.get(card, float("inf")):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            state.used[card] += size
            state.peak[card] = max(state.peak[card], state.used[card])

    def free(self):
        with _lock:
            state.used[self.card] -= self._size
            for stream, tick in self.last_uses.items():
                if stream not in self.recorded and not _is_over(stream, tick, self._owner):
                    state.early_frees[_line()] += 1


def _block_of(tensor):
    return getattr(tensor.untyped_storage(), "block", None)


def _card_of(tensor):
    return block.card if (block := _block_of(tensor)) else None


def _record_stream(tensor, stream):
    with torch._C.DisableTorchFunction():
        _block_of(tensor).recorded.add(stream)


def _mark(tensor, card):
    if card is not None and not _block_of(tensor):
        storage = tensor.untyped_storage()
        storage.block = _Block(card, storage.nbytes())
        weakref.finalize(storage, storage.block.free).atexit = False
    return tensor


# Operations.


def _tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        return _tensors_in(list(value.values()))
    is_nested = isinstance(value, list | tuple)
    return [tensor for each in value for tensor in _tensors_in(each)] if is_nested else []


def _run(compute, inputs, card, *, changed=(), lands_on, waits=False):
    """Do an operation of `card`, whose new tensors lie on `lands_on`."""
    result, stream = compute(), _current_stream(card)
    given = {id(tensor.untyped_storage()) for tensor in inputs}
    new = [_mark(t, lands_on) for t in _tensors_in(result) if id(t.untyped_storage()) not in given]
    if graph := getattr(_here, "graph", None):
        if _tensors_in(result) or changed:
            graph.steps.append((compute, result))
    elif new or changed or waits:  # A view, or a question about a shape, is no work.
        _queue(stream, inputs, [*new, *changed])
    if waits:
        _wait(stream.clock)
    return result


def _to(tensor, *args, copy=False, **kwargs):
    source = _card_of(tensor)
    if args and isinstance(args[0], torch.Tensor):
        card, dtype, layout = _card_of(args[0]), args[0].dtype, None
        non_blocking = kwargs.get("non_blocking")
    else:
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        card = source if device is None else _index(device)
    options = {"copy": copy or source != card} | ({"memory_format": layout} if layout else {})
    compute = functools.partial(tensor.to, dtype or tensor.dtype, **options)
    if source is None and card is None:
        return _on_host(compute, [tensor])
    _require_parent()
    waits = source != card and not non_blocking
    return _run(compute, [tensor], card if source is None else source, lands_on=card, waits=waits)


def _on_host(compute, inputs, reads=False):
    result = compute()
    if reads or any(not hasattr(t.untyped_storage(), "written") for t in _tensors_in(result)):
        _require_written(inputs, None)
    return result


def _in_half(func, args, kwargs):
    """Inputs and output in float16, and sums in float32, as tensor cores have it."""

    def widened(value):
        if not isinstance(value, torch.Tensor):
            return value
        return (value.half() if func in _HALVED else value).float()

    return func(*map(widened, args), **{k: widened(v) for k, v in kwargs.items()}).half()


def _computation(func, args, kwargs):
    is_cast = func in _HALVED and getattr(_here, "autocast", False)
    if func in _HALVED and not is_cast and args[0].dtype != args[1].dtype:
        raise RuntimeError("Input type and weight type should be the same")
    if is_cast or (func in _HALVED | _NORMS and args[0].dtype == torch.float16):
        return lambda: _in_half(func, args, kwargs)
    return lambda: func(*args, **kwargs)


def _require_parent():
    if os.getpid() != state.pid:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")


def _attribute(func, args):
    name, card = getattr(func.__self__, "__name__", ""), _card_of(args[0])
    if card is not None and name in ("device", "is_cuda", "is_cpu"):
        return {"device": torch.device("cuda", card), "is_cuda": True, "is_cpu": False}[name]
    found = func(*args)
    return _mark(found, card) if isinstance(found, torch.Tensor) else found


def _on_card(func, name, args, kwargs, tensors, cards):
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda device type tensor to numpy.")
    is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    changed = _tensors_in(args[0] if is_in_place or kwargs.get("inplace") else kwargs.get("out"))
    # A number may stay on the host, unless it is the target.
    from_host = [t for t in tensors if _card_of(t) is None and t.dim()]
    crosses = len(cards) > 1 or bool(from_host) or any(_card_of(t) is None for t in changed)
    is_indexing = name in ("__getitem__", "__setitem__")
    if crosses and name != "copy_" and not (is_indexing and _card_of(args[0]) is not None):
        raise RuntimeError(f"Expected all tensors to be on the same device ({name})")
    by_mask = is_indexing and any(t.dtype == torch.bool for t in _tensors_in(args[1]))
    non_blocking = name == "copy_" and (kwargs.get("non_blocking") or any(args[2:]))
    waits = name in _WAITING or by_mask or (crosses and not non_blocking)
    compute, card = _computation(func, args, kwargs), min(cards)
    result = _run(compute, tensors, card, changed=changed, lands_on=card, waits=waits)
    if func in _HALVED:
        state.work[card, result.dtype] += 1
    return result


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func, _, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            return _attribute(func, args)
        if name in _HARMLESS:
            return func(*args, **kwargs)
        if name == "to":
            return _to(*args, **kwargs)
        if name == "cpu":
            return _to(args[0], "cpu")
        if name == "pin_memory":
            return args[0]
        kwargs.pop("pin_memory", None)
        tensors = _tensors_in([args, kwargs])
        cards = set(map(_card_of, tensors)) - {None}
        if kwargs.get("device") is not None:
            card, kwargs["device"] = _index(kwargs["device"]), "cpu"
            if card is None:
                return func(*args, **kwargs)
            _require_parent()
            waits = name in ("tensor", "as_tensor")
            return _run(lambda: func(*args, **kwargs), [], card, lands_on=card, waits=waits)
        if not cards:
            reads = name in _WAITING or name in ("numpy", "__array__")
            return _on_host(lambda: func(*args, **kwargs), tensors, reads)
        _require_parent()
        return _on_card(func, name, args, kwargs, tensors, cards)


# Graphs.


class _Pool:
    """The memory of some graphs. Its handle is void once the last of them has died."""

    graphs = None


class _Graph:
    def replay(self):
        state.replays += 1
        with torch._C.DisableTorchFunction():
            for compute, result in self.steps:
                for old, new in zip(_tensors_in(result), _tensors_in(compute()), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            _queue(_current_stream(self.card), [], _tensors_in(self.steps[-1][1]))


@contextlib.contextmanager
def _capturing(graph, pool=None, stream=None, **_):
    pool, stream = pool or _Pool(), stream or Stream()
    if pool.graphs is None:
        pool.graphs = weakref.WeakSet()
    elif not pool.graphs:
        raise RuntimeError("it->second->use_count > 0 INTERNAL ASSERT FAILED")
    pool.graphs.add(graph)
    graph.steps, graph.card = [], stream.card
    _synchronize()
    with _on_stream(stream), _setting("graph", graph):
        yield
