"""The kit inside mlx.nn and mlx-lm models.

patching     `patch`, which offers each module to the rules, and its report
blocks       the rule for modules that run as fused graphs
layers, attention, masks
             the rules for the modules inside one that runs its own code
classes      the subclasses that patched modules get
cost_rule    whether the kit is worth its Python, its trace and its first use
survey, trial
             what the report says

guards       the facts that a decision rests on, as a function that checks them again
lookups      attributes and methods, read through a guard
library      whether a function of MLX's or mlx-lm's is unmodified
bytecode     what a function's code mentions
recording    runs a module's code on stand-ins, for its tape and its guard
effects      adds caches, random draws and collectives to that
tape         what the code did with arrays
stages       a tape, cut at its side effects, as rewritten graphs
lengths      the graph of hand-written attention, for any length of cache

heads        whether a model's logits are one linear layer's output
training     mlx-lm's loss on such a head, for `steelkit lm lora`
models       loading, for the commands
generation   timed and watched runs of mlx-lm's generation loop, for `steelkit bench`
forecast     what a model would run on a chip, for `steelkit explain`
launch_count the launches that a lazy graph stands for
"""
