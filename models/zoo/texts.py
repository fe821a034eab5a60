"""Short texts of three kinds, on which a quantized language model is compared with its float32 original."""

PROSE = """\
The lighthouse stood at the end of a long spit of shingle, and for most of the year nobody went there \
but the keeper and the boy who brought his bread. Each evening the keeper climbed the hundred and twelve \
steps, trimmed the wick, wound the clockwork that turned the lens, and wrote the state of the weather in \
a book. A lens of that kind is made of rings of glass, each of which bends the light by a slightly \
different angle, so that rays which left the flame in every direction go out to sea side by side. It \
weighs far less than a solid lens of the same power, and it wastes less light. Sailors told one tower \
from another by counting the seconds between the flashes. When electricity reached the coast in 1931, a \
motor took the place of the clockwork, and a bulb no larger than a pear took the place of the flame. The \
keeper stayed on for another twenty years, because somebody had to clean the salt from the windows. \
Today a computer in a distant office checks the lamp once a minute, and ships find their position from \
satellites. Why, then, is the light still lit? Receivers fail, batteries run down, and a person at the \
wheel on a dark night likes to see with their own eyes that the rocks are where the chart says they are."""

CHAT = """\
<|im_start|>user
My bread comes out flat and heavy. What am I doing wrong?<|im_end|>
<|im_start|>assistant
The most common cause is yeast that has died or has not had enough time. Try these steps:

1. Stir the yeast into warm water with a little sugar. It should foam within ten minutes.
2. Knead the dough until you can stretch it thin without tearing it.
3. Let it rise until it has doubled, which can take two hours in a cold kitchen.<|im_end|>
<|im_start|>user
Thanks. The recipe asks for 500 grams of flour and 325 grams of water. How much water for 800?<|im_end|>
<|im_start|>assistant
The water is 65% of the flour's weight, so 800 grams of flour need 520 grams of water. Raise the salt and \
the yeast in the same proportion, and bake the larger loaf for about ten minutes longer.<|im_end|>
"""

CODE = """\
def merge_intervals(intervals):
    # Returns the smallest list of intervals that covers the same points.
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged


def free_slots(meetings, day_start=9, day_end=17):
    slots, now = [], day_start
    for start, end in merge_intervals(meetings):
        if start > now:
            slots.append((now, start))
        now = max(now, end)
    if now < day_end:
        slots.append((now, day_end))
    return slots


print(free_slots([(10, 11), (13, 15), (14, 16)]))
"""

TEXTS = {"prose": PROSE, "chat": CHAT, "code": CODE}
