"""`run.loader`"""

from itertools import chain

from hypothesis import given
from hypothesis import strategies as st

from support.loaders import Augmented, batches, loaders


@given(st.integers(4, 40), st.integers(4, 9), st.integers(1, 4), st.data())
def test_each_sample_comes_once_and_alike_on_any_ranks_from_any_batch(size, batch_size, ranks, data):
    whole, shared = (batches(loaders(Augmented(size), batch_size, count)) for count in (1, ranks))
    assert sorted(chain(*whole)) == sorted(chain(*shared))
    assert sorted(index for index, _ in chain(*shared)) == list(range(size))
    assert whole[: len(shared) - 1] == shared[:-1]
    skipped = data.draw(st.integers(0, len(shared) - 1))
    dataset = Augmented(size)
    assert batches(loaders(dataset, batch_size, ranks), skipped * batch_size) == shared[skipped:]
    assert len(dataset.loaded) == size - skipped * batch_size
