import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from foresay.policy.engine.tree import grow_tree


@given(st.lists(st.lists(st.sampled_from([0, 1, 256, 257]), min_size=1, max_size=6), min_size=1, max_size=8))
def test_tokens_share_a_slot_exactly_when_they_share_all_that_precedes_them(sequences):
    branches = grow_tree([np.array(sequence) for sequence in sequences])
    assert sorted(member for branch in branches for member in branch.members) == list(range(len(sequences)))
    pairs = {
        (tuple(sequences[member][: place + 1]), int(branch.slots[place]))
        for branch in branches
        for member in branch.members
        for place in range(len(sequences[member]))
    }
    assert (
        len(pairs) == len(dict(pairs)) == len({slot for _, slot in pairs}) == sum(b.unread for b in branches)
    )
