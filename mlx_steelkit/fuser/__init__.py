"""`sk.compile`: a function's graph, rewritten onto the kit's public ops.

function     mx.compile's contract, and the cache of traces
trees        finds and replaces the arrays in arguments and state
graph        exports lazy arrays as a graph that can be edited
primitives   replays MLX's primitives, and checks each replay
views        builds views, and sees through them
rewrite      applies the rules in order, and runs the result
rules/       one pattern in each file
"""
