"""The verifier of statement trees. Every kernel of the suite passes it; these are the trees that must not."""

import pytest

import minifuser as mf
from minifuser.codegen.tree import Array, Barrier, Call, CopyAsync, For, If, Let, Return, Scope, Wait
from minifuser.codegen.tree_verifier import verify_tree
from minifuser.codegen.work import RunLap

LANE = Let("const int", "lane", "threadIdx.x % 32")
TILE = Let("const int", "tile", "blockIdx.x")
SYNC, COPY, WAIT = Barrier("__syncthreads()"), CopyAsync("copy()"), Wait("wait()")


def loop(start, *body):
    return For("int", "i", start, "i < 64", "++i", body)


SOUND = {
    "a barrier under a test that all threads share": (TILE, If("tile < p.tiles", (SYNC, Return()))),
    "a barrier in a loop that all threads share": (TILE, loop("tile", If("i > 0", (SYNC,)))),
    "a barrier after a branch": (LANE, If("lane == 0", (Call("work(lane)"),)), SYNC),
    "one name in two scopes": (Scope((LANE,)), Scope((LANE, Call("work(lane)")))),
    "a member named as a variable is": (Call("work(p.lane)"), LANE),
    "a copy and its wait": (loop("0", COPY), WAIT),
}

BROKEN = {
    "work that is left": ((Scope((RunLap(0, ()),)),), "no pass has spelled out RunLap"),
    "a use before the declaration": ((Call("work(lane)"), LANE), "lane is used outside its scope"),
    "a use after the scope": ((Scope((LANE,)), Call("work(lane)")), "lane is used outside its scope"),
    "a counter after its loop": ((loop("0", SYNC), Call("work(i)")), "i is used outside its scope"),
    "two declarations": ((LANE, Array("float", "lane", "[4]")), "lane is declared twice"),
    "a declaration from itself": ((LANE, Scope((Let("int", "lane", "lane + 1"),))), "or from itself"),
    "a barrier in a branch": ((LANE, If("lane < 16", (Scope((SYNC,)),))), "only some threads"),
    "a barrier in the other branch": (
        (LANE, If("lane < 16", (Call("work()"),), (SYNC,))),
        "only some threads",
    ),
    "a barrier in a thread's own loop": ((LANE, loop("lane", SYNC)), "only some threads"),
    "a barrier behind registers": ((Array("int", "a", "[1]"), If("a[0]", (SYNC,))), "only some threads"),
    "an early return": ((If("threadIdx.x > 0", (Return(),)),), "only some threads"),
    "a copy with no wait": ((COPY,), "nothing waits"),
    "a copy after the last wait": ((COPY, WAIT, COPY), "nothing waits"),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_trees_pass(name):
    verify_tree(SOUND[name])


@pytest.mark.parametrize("name", BROKEN)
def test_broken_trees_are_refused(name):
    statements, message = BROKEN[name]
    with pytest.raises(mf.CompileError, match=message):
        verify_tree(statements)
