"""Keeps address spaces out of deduced template arguments.

Given a local float, Metal deduces `T = float` for a parameter `thread T&`. With `thread` erased,
clang would deduce `__private float`, or even `__global float` from a device pointer. So such a
parameter deduces T only if no other one can, and the rest of the function then sees T stripped.
"""

from .tokens import Source


def protect(source: Source, template: int) -> None:
    """Respells the function template, if it is one, whose `template` keyword is at that index."""
    if source.text(template + 1) != "<":
        return
    stop = template
    while source.text(stop) not in ("{", ";", ""):
        # A default argument may have braces of its own.
        stop = (source.closer(stop) if source.text(stop) == "(" else stop) + 1
    if "thread" not in source.texts[template:stop]:
        return
    outer = source.outermost(template + 1, stop)
    lists = [at for at in outer if source.texts[at] == "(" and "thread" in _within(source, at)]
    if not lists:
        return

    head, parameters = range(template, outer[1]), range(lists[0], source.closer(lists[0]))
    end = source.closer(stop) if source.text(stop) == "{" else stop
    for name in {source.texts[at + 1] for at in head if source.texts[at] in ("typename", "class")}:
        uses = [
            at
            for at in range(head.stop, end)
            if source.texts[at] == name and source.texts[at - 1] not in (".", "->", "::")
        ]
        direct = [at for at in uses if at in parameters and _is_thread_target(source, at)]
        if not direct:
            continue
        if any(at in parameters and at not in direct and _deduces(source, at) for at in uses):
            stripped = direct
        else:
            stripped = [at for at in uses if at != direct[0]]
            if stop < end:
                source.tokens[stop].spelling += (
                    f" static_assert(__sim::is_thread<{name}>, "
                    f"\"a 'thread {name}' parameter cannot refer to another address space\");"
                )
        for at in stripped:
            source.tokens[at].spelling = f"__sim::plain<{name}>"


def _within(source: Source, opener: int) -> list[str]:
    return source.texts[opener : source.closer(opener)]


def _is_thread_target(source: Source, at: int) -> bool:
    before = [text for text in source.texts[at - 2 : at] if text != "const"]
    after = [text for text in source.texts[at + 1 : at + 4] if text not in ("const", "(")]
    is_array = after[1:2] == ["["]
    return before[-1:] == ["thread"] and (after[0] in ("*", "&") or is_array)


def _deduces(source: Source, at: int) -> bool:
    return "::" not in source.texts[at + 1 : at + 3] and source.text(at + 1) != "("
