"""Lets the runtime see which lanes are together.

A GPU runs a simdgroup's divergent branches one after another, and its lanes meet again after
them. Fibers run ahead instead, so each call that can reach a collective operation pushes its
position, and the iteration of each loop around it, on the thread's path. Lanes with equal paths
are active together, and the smallest path goes first. Clang emits blocks in source order, so a
position is an index into the function, and a loop is a backward branch.
"""

from collections import defaultdict

from .ir import LABEL, TARGET, Function, Module, callee

# What these do depends on which lanes are active.
_EXCHANGES = {"__sim_shuffle", "__sim_ballot", "__sim_combine"}
# All lanes must reach these, which only a checked kernel verifies.
_RENDEZVOUS = {"__sim_simd_barrier", "__sim_mma", "__sim_gather", "__sim_uniform"}


def track_paths(module: Module, checked: bool) -> None:
    calls = {
        function.name: {at: name for at, text in enumerate(function.body) if (name := callee(text))}
        for function in module.functions
    }
    exchanges = any(not _EXCHANGES.isdisjoint(sites.values()) for sites in calls.values())
    if not (checked or exchanges):
        return
    # A barrier that orders no memory may stand in a branch, and must then precede what follows.
    reaching = {"__sim_barrier", *_EXCHANGES, *(_RENDEZVOUS if checked else ())}
    while callers := {
        name for name in calls.keys() - reaching if not reaching.isdisjoint(calls[name].values())
    }:
        reaching |= callers
    for function in module.functions:
        if sites := [at for at, name in calls[function.name].items() if name in reaching]:
            _bracket(module, function, sites)
    module.declare("void @__sim_enter(i32, i32, i32)", "void @__sim_leave(i32)")


def _bracket(module: Module, function: Function, sites: list[int]) -> None:
    body = function.body
    labels = {label[1]: at for at, text in enumerate(body) if (label := LABEL.match(text))}
    branches = defaultdict(list)
    for at, text in enumerate(body):
        if "label %" in text:
            for target in TARGET.findall(text):
                branches[labels[target]].append(at)
    loops = [range(head, max(sources)) for head, sources in sorted(branches.items())]
    loops = [loop for loop in loops if any(site in loop for site in sites)]

    before: dict[int, list[str]] = defaultdict(list)
    for loop in loops:
        counter, first = f"%sim.loop.{loop.start}", loop.start + 1
        before[1].append(f"  {counter} = alloca i32")
        for entrance in branches[loop.start]:
            if entrance < loop.start:
                before[entrance].append(f"  store i32 0, ptr {counter}")
        while " = phi " in body[first]:
            first += 1
        before[first] += [
            f"  {counter}.old = load i32, ptr {counter}",
            f"  {counter}.new = add i32 {counter}.old, 1",
            f"  store i32 {counter}.new, ptr {counter}",
        ]
    for site in sites:
        heads = [loop.start for loop in loops if site in loop]
        steps = [f"i32 {head}, i32 %sim.loop.{head}.new, i32 0" for head in heads]
        steps.append(f"i32 {site}, i32 0, i32 {module.line(body[site])}")
        before[site] += [f"  call void @__sim_enter({step})" for step in steps]
        body[site] += f"\n  call void @__sim_leave(i32 {len(steps)})"
    function.body = [text for at, own in enumerate(body) for text in (*before.get(at, ()), own)]
