"""The reader of compiled programs, on one whose costs can be worked out on paper."""

import pytest

from benchmarks.layer_costs import beside, glue_bytes
from moe_jax.sizing.compiled import Instruction, groups, read_costs

# Four GPUs, two to a machine. Each sends from an array of 400 bytes.
PROGRAM = """
%stay (p: f32[100]) -> f32[100] {
  ROOT %p = f32[100]{0} parameter(0)
}

%cross (p: f32[100]) -> f32[100] {
  %p = f32[100]{0} parameter(0)
  ROOT %permute = f32[100]{0} collective-permute(%p), source_target_pairs={{0,1},{1,2}}
}

%body (p: f32[100]) -> f32[100] {
  %p = f32[100]{0} parameter(0)
  ROOT %either = f32[100]{0} conditional(%index, %p, %p), branch_computations={%stay, %cross}
}

%wrapped (p: f32[100]) -> f32[25] {
  %p = f32[100]{0} parameter(0)
  ROOT %scatter = f32[25]{0} reduce-scatter(%p), replica_groups={}, to_apply=%add
}

ENTRY %main (x: f32[100]) -> f32[100] {
  %x = f32[100]{0} parameter(0)
  %start = (f32[100]{0}, f32[400]{0}) all-gather-start(%x), replica_groups={{0,1,2,3}}
  %kernel = f32[100]{0} custom-call(%x), custom_call_target="k", metadata={op_name="experts/down"}
  %done = f32[400]{0} all-gather-done(%start)
  %inside = f32[100]{0} all-to-all(%x), replica_groups=[2,2]<=[4]
  %everywhere = f32[100]{0} all-to-all(%x), replica_groups={{0,1,2,3}}
  %sum = f32[100]{0} all-reduce(%x), replica_groups=[2,2]<=[2,2]T(1,0), to_apply=%add
  %async = ((f32[100]{0}), f32[25]{0}) async-start(%x), calls=%wrapped
  %async.done = f32[25]{0} async-done(%async)
  %thrice = f32[100]{0} while(%x), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %unknown = f32[100]{0} while(%x), condition=%c, body=%body
}
"""


def test_bytes_on_each_link_through_loops_and_conditionals():
    costs = read_costs(PROGRAM, 4, 2, dynamic_trips=2)
    assert [(one.kind, one.network_bytes, one.nvlink_bytes, one.machines) for one in costs.collectives] == [
        ("all-gather", 400, 800, 2),
        ("all-to-all", 0, 200, 1),
        ("all-to-all", 200, 100, 2),
        ("all-reduce", 400, 0, 2),
        ("reduce-scatter", 100, 200, 2),
        *[("collective-permute", 400, 0, 2)] * 5,
    ]
    assert [beside(one) for one in costs.launches if beside(one)] == [("experts/down",)]
    assert costs.totals()["launches"] == 11


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("mesh['a'=2,'b'=3] {'a'}", [[0, 3], [1, 4], [2, 5]]),
        ("mesh['a'=2,'b'=3] {'b','a'}", [[0, 3, 1, 4, 2, 5]]),
        ("mesh['a'=3,'b'=2], device_ids=([2,3]T(1,0)) {'b'}", [[0, 3], [1, 4], [2, 5]]),
    ],
)
def test_groups_that_are_given_as_mesh_axes(text, wanted):
    assert groups(Instruction("a", "f32[]", "all-reduce", [], f", replica_groups={text}"), 6).tolist() == wanted


GLUE = """
%lookup (table: f32[1000], ids: s32[10]) -> f32[10] {
  %table = f32[1000]{0} parameter(0)
  %ids = s32[10]{0} parameter(1)
  %view = f32[1000,1]{1,0} bitcast(%table)
  ROOT %rows = f32[10]{0} gather(%view, %ids)
}

%store (table: f32[1000], ids: s32[10], rows: f32[10]) -> f32[1000] {
  %table = f32[1000]{0} parameter(0)
  %ids = s32[10]{0} parameter(1)
  %rows = f32[10]{0} parameter(2)
  ROOT %new = f32[1000]{0} scatter(%table, %ids, %rows)
}

%product (table: f32[1000]) -> f32[] {
  %table = f32[1000]{0} parameter(0)
  ROOT %dot = f32[] dot(%table, %table)
}

ENTRY %main (table: f32[1000], ids: s32[10]) -> f32[1000] {
  %table = f32[1000]{0} parameter(0)
  %ids = s32[10]{0} parameter(1)
  %rows = f32[10]{0} fusion(%table, %ids), calls=%lookup
  %stored = f32[1000]{0} fusion(%table, %ids, %rows), calls=%store
  %square = f32[] fusion(%table), calls=%product
  %kernel = f32[1000]{0} custom-call(%table), custom_call_target="k"
  ROOT %copy = f32[1000]{0} copy(%stored)
}
"""


def test_glue_counts_only_the_parts_of_arrays_that_are_touched():
    assert [glue_bytes(launch) for launch in read_costs(GLUE, 1, 1).launches] == [120, 120, 0, 0, 8000]
