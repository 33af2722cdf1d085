"""Messages and permanent records come back as they went."""

import dataclasses
import json
import typing

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hydra_launch import protocol
from hydra_launch.checkpoint.manifest import Manifest
from hydra_launch.training.cursor import Cursor, LoopId, Position

PLAIN = st.none() | st.integers() | st.text(max_size=3)
OPEN_FIELDS = {
    protocol.Returned: st.builds(protocol.Returned, PLAIN | st.dictionaries(st.just("kind"), PLAIN)),
    protocol.Progress: st.builds(protocol.Progress, metrics=st.dictionaries(st.text(max_size=3), PLAIN)),
}
for kind, strategy in OPEN_FIELDS.items():
    st.register_type_strategy(kind, strategy)


@settings(max_examples=150)
@given(st.from_type(protocol.Message))
def test_message_comes_back_with_its_types_as_one_line(message):
    line = protocol.encode(message)
    assert repr(protocol.decode(line)) == repr(message) and line.count(b"\n") == 1


def test_every_dataclass_of_the_protocol_can_be_sent():
    declared = {value for value in vars(protocol).values() if dataclasses.is_dataclass(value)}
    assert declared == set(protocol._TYPES.values()) > set(typing.get_args(protocol.Message))


def test_result_may_hold_anything():
    @dataclasses.dataclass
    class Start:
        x: int

    result = protocol.decode(protocol.encode(protocol.Returned([np.arange(2), Start(1)]))).result
    assert result[0] == [0, 1] and result[1].endswith("Start(x=1)")


@given(st.lists(st.integers(1, 4), min_size=1, max_size=6))
def test_membership_gives_each_rank_to_one_supervisor(counts):
    membership = protocol.Membership(counts, machines=1)
    dealt = [(rank, index) for index in range(len(counts)) for rank in membership.ranks_of(index)]
    assert dealt == [(rank, membership.supervisor_of(rank)) for rank in range(membership.world_size)]


@settings(max_examples=30)
@given(st.from_type(Manifest))
def test_manifest_comes_back_unless_it_was_altered(tmp_path_factory, manifest):
    file = tmp_path_factory.getbasetemp() / "manifest.json"
    file.write_bytes(manifest.to_bytes())
    assert repr(Manifest.of(file.parent)) == repr(manifest)
    file.write_text(json.dumps(json.loads(manifest.to_bytes()) | {"step": manifest.step + 1}))
    assert Manifest.of(file.parent) is None


def test_cursor_keeps_the_keys_of_format_1():
    state = {
        "place": [1, 2, 3],
        "offset": 4,
        "feed": {"sample": 5},
        "rng": {"a": 6},
        "draws": {},
        "best": 7,
        "revision": {},
    }
    cursor = Cursor(Position(LoopId(1, 2, 3), 4, {"sample": 5}, {"a": 6}, {}), 7, {}, bucket_orders=None)
    assert Cursor.from_state(state) == cursor == Cursor.from_state(cursor.to_state())
    assert cursor.to_state() == state | {"beside": [], "doubts": [], "wandb": {}, "buckets": None}
