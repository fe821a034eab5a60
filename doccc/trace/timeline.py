"""Puts device work on the host's clock, at the moment of its launch.

An iteration is then a span of host time. It owns what any thread launched in it, however late that ran.
"""

from functools import cached_property
from pathlib import Path

import numpy as np

from doccc.errors import InputError
from doccc.trace.events import NO_ID, Events, Kind
from doccc.trace.operators import Role
from doccc.trace.spans import Ints, Mask, Spans, running_total

UNPLACED = np.iinfo(np.int64).min
MODULE_PREFIX = "nn.Module: "


class Timeline:
    """A trace's work, and the host calls that lead to it.

    Work is kernels and transfers. In a trace with neither, operators stand in for kernels.
    """

    def __init__(self, path: Path, events: Events) -> None:
        self.path = path
        self.events = events
        device = events.of_kind(Kind.KERNEL, Kind.TRANSFER)
        self.on_device = bool(device.any())
        self.is_kernel = events.of_kind(Kind.KERNEL) if self.on_device else _cpu_kernels(events)
        self.is_work = device | self.is_kernel
        if not self.is_work.any():
            raise InputError(f"{path} has no kernels and no operators; record it with CPU or GPU activity")

        _check_one_process(path, events)
        launcher = _launchers(events)
        self.has_launches = bool((launcher[device] >= 0).any())
        #: The host time at which each event counts. Work launched before the recording began has none.
        self.time: Ints = np.where(launcher >= 0, events.start[launcher], events.start)
        if self.has_launches:
            needs_launch = device | events.of_kind(Kind.DEVICE_ANNOTATION) | (events.correlation != NO_ID)
            self.time[needs_launch & (launcher < 0)] = UNPLACED
        self.time[events.of_kind(Kind.METADATA)] = UNPLACED

        work = np.flatnonzero(self.is_work & (self.time != UNPLACED))
        #: The rows of the work in order of launch, and of the call that launched each.
        self.work = work[np.lexsort((events.start[work], self.time[work]))].astype(np.int32)
        self.launch: Ints = np.where(launcher[self.work] >= 0, launcher[self.work], self.work).astype(
            np.int32
        )
        self.work_time = self.time[self.work]
        self.work_duration = events.end[self.work] - events.start[self.work]
        self._total = running_total(self.work_duration)
        self._roles: dict[tuple[Role, ...], Ints] = {}

    def device_time(self, spans: Spans) -> Ints:
        """The duration of the work launched in each span."""
        first, last = spans.bounds(self.work_time)
        return self._total[last] - self._total[first]

    def coverage(self, spans: Spans) -> float:
        """The share of all launched device time that falls in `spans`."""
        return float(self.device_time(spans).sum() / max(self._total[-1], 1))

    @cached_property
    def searched(self) -> Mask:
        """The host calls whose name leads to device work at least once.

        Dropping single idle calls would make iterations unequal: a first one often finds nothing to
        clear or to copy.
        """
        events = self.events
        calls = events.of_kind(Kind.FRAME, Kind.OPERATOR, Kind.RUNTIME)
        calls &= np.isin(events.thread, np.unique(events.thread[self.launch]))
        # A launch on any thread counts, since a call may wait for another thread, as `backward` does.
        rows = np.flatnonzero(calls & ~events.of_kind(Kind.RUNTIME))
        leads_to_work = np.zeros(len(calls), dtype=bool)
        leads_to_work[rows] = Spans(events.start[rows], events.end[rows]).count(self.work_time) > 0
        leads_to_work[self.launch] = calls[self.launch] = True
        names = np.zeros(len(events.names), dtype=bool)
        names[events.name[leads_to_work]] = True
        return np.asarray(calls & names[events.name])

    @cached_property
    def is_module(self) -> Mask:
        """The calls of a `torch.nn.Module`. Their names tell one instance from another."""
        return self.searched & self.events.named(lambda name: name.startswith(MODULE_PREFIX))

    def without_idle(self, spans: Spans) -> Spans:
        """The spans that launch something, even if the profiler missed the kernels."""
        return spans[spans.count(self._launch_times) > 0]

    @cached_property
    def _launch_times(self) -> Ints:
        events = self.events
        launches = np.isin(events.name, np.unique(events.name[self.launch])) & (self.time != UNPLACED)
        return np.sort(self.time[launches])

    def times_of(self, *roles: Role) -> Ints:
        """When operators or kernels with one of the roles were called. Nested ones count once."""
        if roles not in self._roles:
            events = self.events
            named = events.named(lambda name: any(role.matches(name) for role in roles))
            operators = events.spans(np.flatnonzero(named & events.of_kind(Kind.OPERATOR)))
            kernels = self.time[named & events.of_kind(Kind.KERNEL)]
            bare = kernels[(kernels != UNPLACED) & (operators.locate(kernels) < 0)]
            self._roles[roles] = np.sort(np.concatenate((operators.start, bare)))
        return self._roles[roles]


def _launchers(events: Events) -> Ints:
    """For each event, the row of the host call that started it, or -1."""
    launcher = _lookup(events.correlation, events.of_kind(Kind.RUNTIME), events.correlation)
    # The profiler sometimes drops a launch but still names the operator that made it.
    lost = (launcher < 0) & events.of_kind(Kind.KERNEL, Kind.TRANSFER, Kind.DEVICE_ANNOTATION)
    hosts = events.of_kind(Kind.OPERATOR, Kind.ANNOTATION)
    launcher[lost] = _lookup(events.external, hosts, events.external[lost])
    return launcher


def _lookup(ids: Ints, among: Mask, wanted: Ints) -> Ints:
    rows = np.flatnonzero(among & (ids != NO_ID))
    if not len(rows):
        return np.full(len(wanted), -1)
    known, first = np.unique(ids[rows], return_index=True)
    position = np.searchsorted(known, wanted).clip(max=len(known) - 1)
    return np.where(known[position] == wanted, rows[first][position], -1)


def _check_one_process(path: Path, events: Events) -> None:
    """Correlation ids and iterations mean something only within one process."""
    threads = np.unique(events.thread[events.of_kind(Kind.RUNTIME)])
    processes = {str(events.threads[thread][0]) for thread in threads}
    if len(processes) > 1:
        raise InputError(
            f"{path} merges launches from {len(processes)} processes; split each process's own trace instead"
        )


def _cpu_kernels(events: Events) -> Mask:
    """The outermost operators, looking through wrappers such as autograd's nodes and compiled regions."""
    is_operator = events.of_kind(Kind.OPERATOR)
    wrapper = events.named(lambda name: "::" not in name or "autograd::" in name)
    rows = np.flatnonzero(is_operator)
    rows = rows[np.lexsort((-events.end[rows], events.start[rows], events.thread[rows]))]
    this, following = rows[:-1], rows[1:]
    calls_next = (events.thread[this] == events.thread[following]) & (
        events.start[following] < events.end[this]
    )
    is_operator[this[calls_next & wrapper[this]]] = False
    kernels = np.zeros_like(is_operator)
    kernels[events.outermost_by_thread(np.flatnonzero(is_operator))] = True
    return kernels
