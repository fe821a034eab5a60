"""State in a module's attributes is refused, caches are not, and compiling leaves the module as it was."""

import copy
import dataclasses
import itertools
import re
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from doccc.errors import InputError
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, assert_gives, normal


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Keeper(nn.Module):
    instances = 0

    def __init__(self, step):
        super().__init__()
        self.step, self.linear = step, nn.Linear(3, 3)
        self.total, self.older, self.last = torch.zeros(3), torch.zeros(3), None
        self.calls, self.is_first, self.history, self.table = 0, True, [], {}
        self.window, self.array = deque(maxlen=4), np.zeros(1, np.float32)
        self.namespace, self.slotted = SimpleNamespace(total=torch.zeros(3)), Slotted()
        self.positions, self.ticks, self.random = None, itertools.count(), np.random.default_rng(0)

    def forward(self, x):
        return self.step(self, x)

    def summary(self):
        return repr([*(item for item in vars(self).items() if "hook" not in item[0]), Keeper.instances])


def assigned(m, x):
    m.total = m.total + x
    return m.total * 2


def added_in_place(m, x):
    m.total += x
    return m.total * 2


def counted_in_a_tensor(m, x):
    m.total.add_(1)
    return x * m.total


def written_through_a_view(m, x):
    result = x + m.total
    m.total[1:] = x[:2]
    return result


def assigned_to_data(m, x):
    result, m.total.data = x + m.total, x
    return result


def assigned_to_a_parameters_data(m, x):
    m.linear.bias.data = m.linear(x)
    return x + m.linear.bias


def delayed(m, x):
    result, m.older, m.total = m.older + x, m.total, x
    return result


def first_input_kept(m, x):
    m.last = x.clone() if m.last is None else m.last
    return x - m.last


def created_then_written(m, x):
    m.last = torch.zeros(3) if m.last is None else m.last
    return m.last.add_(x) * 2


def written_from_the_second_call_on(m, x):
    if m.last is None:
        m.last = torch.ones(3)
        return x * m.last
    result = x * m.last
    m.last += 1
    return result


def counted(m, x):
    m.calls += 1
    return x if m.calls < 100 else -x


def flagged(m, x):
    was_first, m.is_first = m.is_first, False
    return x if was_first else -x


def appended(m, x):
    m.history.append(x)
    return x if len(m.history) < 5 else sum(m.history)


def queued(m, x):
    m.window.append(x)
    return sum(m.window)


def in_an_object(m, x):
    m.namespace.total = m.namespace.total + x
    return m.namespace.total


def in_a_slot(m, x):
    m.slotted.count += 1
    return x * m.slotted.count


def in_an_array(m, x):
    m.array += 1
    return x * float(m.array[0])


def in_a_generator(m, x):
    return x * next(m.ticks) + m.random.normal()


def in_the_class(m, x):
    Keeper.instances += 1
    return x * Keeper.instances


def in_a_new_attribute(m, x):
    m.linear.seen = getattr(m.linear, "seen", 0) + x
    return m.linear.seen


STATES = {
    assigned: "self.0.total",
    added_in_place: "self.0.total",
    counted_in_a_tensor: "self.0.total",
    written_through_a_view: "self.0.total",
    assigned_to_data: "self.0.total",
    assigned_to_a_parameters_data: "self.0.linear.bias",
    delayed: "self.0.older",
    first_input_kept: "self.0.last",
    created_then_written: "self.0.last",
    written_from_the_second_call_on: "self.0.last",
    counted: "self.0.calls",
    flagged: "self.0.is_first",
    appended: "self.0.history[1]",
    queued: "self.0.window[1]",
    in_an_object: "self.0.namespace.total",
    in_a_slot: "self.0.slotted.count",
    in_an_array: "self.0.array",
    in_a_generator: "self.0.ticks, self.0.random",
    in_the_class: "self.0.__class__.instances",
    in_a_new_attribute: "self.0.linear.seen",
}


@pytest.mark.parametrize("step", STATES)
def test_state_is_refused_by_its_name(step):
    keeper = Keeper(step)
    before, history = keeper.summary(), keeper.history
    with pytest.raises(InputError, match=f"state.*{re.escape(STATES[step])}"):
        imported(nn.Sequential(keeper), (normal(3),))
    assert keeper.summary() == before
    assert keeper.history is history
    assert not hasattr(keeper.linear, "seen")


def caching(m, x):
    if m.last is None or len(m.last) < len(x):
        m.last = x.new_zeros(8)
        m.last[::2] = torch.arange(4).sin()
    if m.positions is None:
        m.positions = torch.arange(3).type_as(x) * torch.tensor(0.5) + torch.ones_like(x)
    if x.shape not in m.table:
        m.table[x.shape] = mask = torch.ones(3, 3).tril()
    else:
        mask = m.table[x.shape].to(x.dtype)[:3]
    m.is_first, m.calls = False, len(x)
    m.total = m.linear(x) * torch.tensor([1.0, 2.0, 3.0])  # Each call writes it before reading it.
    m.history[:] = [m.total.softmax(0)]
    return mask @ m.total + m.last[:3] + m.positions


def test_caches_and_records_of_the_last_call_are_no_state():
    keeper, x = Keeper(caching), normal(3)
    module = nn.Sequential(keeper, keeper.linear, keeper)
    before, eager = keeper.summary(), copy.deepcopy(module)
    program = imported(module, (x,))
    assert keeper.summary() == before
    for scale in (1, 2):
        assert_gives(program, x * scale, eager(x * scale))


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_a_weight_that_a_hook_recomputes_is_no_state():
    module, x = nn.utils.weight_norm(nn.Linear(3, 3)), normal(3)
    assert_gives(imported(module, (x,)), x, module(x))


def test_inputs_stay_apart_whatever_memory_their_examples_share():
    module, x = Function(lambda a, b, c, d: (a - b, c * 2 - d, a.lerp(module.table, 0.5))), normal(4)
    module.table = x
    inputs = normal(4, 4).unbind()
    assert_gives(imported(module, (x, x, x[:], x.view(4))), inputs, module(*inputs))
    with pytest.raises(InputError, match="one tensor as several examples"):
        imported(torch.export.export(Function(torch.sub), (x, x)))


def stores_at_a_position(ring, x, position):
    ring = ring.clone()
    ring[position] += x
    ring[1:, position - 4] = x[None].double()
    ring[..., None, position + 1] = 2
    ring[2, position] = ring[position, position]
    return ring


def test_a_tensor_with_no_axes_may_say_where_to_store():
    ring, x = normal(5, 4), normal(4)
    program = imported(Function(stores_at_a_position), (ring, x, torch.tensor(0)))
    inputs = ring, x, torch.tensor(2)
    assert_gives(program, inputs, stores_at_a_position(*inputs))
    with pytest.raises(InputError, match=r"branch with torch\.cond"):
        imported(Function(lambda x: x if x.sum() > 0 else -x), (x,))


def names_a_buffer_twice(m, x):
    m.now += x
    gap, m.before = m.now - m.before, m.now
    return gap


def test_buffers_that_come_to_share_memory_are_refused_if_one_is_written():
    keeper = Keeper(names_a_buffer_twice)
    keeper.now, keeper.before = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.zeros(3))
    with pytest.raises(InputError, match="now and before share memory"):
        imported(keeper, (normal(3),))


def test_a_module_may_be_made_in_inference_mode():
    with torch.inference_mode():
        norm, keeper = nn.BatchNorm1d(3).eval(), Keeper(names_a_buffer_twice)
        norm.running_mean.normal_()
        keeper.now, keeper.before = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.zeros(3))
        x = normal(2, 3)
        wanted = norm(x)
    assert_gives(imported(norm, (x,)), (x,), wanted)
    with pytest.raises(InputError, match="now and before share memory"):
        imported(keeper, (normal(3),))
