"""The kit inside mlx.nn and mlx-lm models.

patching     `patch`, which offers each module to the rules, and its report
layers, mlps, experts, attention, rewritten, masks
             the rules, one for each kind of module
classes      the subclasses that patched modules get
cost_rule    their methods, which choose between the kit and the module's own code
survey       what the report says about modules that no rule takes

guards       the facts that a decision rests on, as a function that checks them again
lookups      attributes and methods, read through a guard
library      whether a function of MLX's or mlx-lm's is unmodified
recording    runs a module's code on stand-ins, for its tape and its guard
tape         the array operations that the code made
activations  a part of a tape as an epilogue
bytecode     what a function's code mentions

models       loading, for the commands
generation   timed and watched runs of mlx-lm's generation loop, for `steelkit bench`
forecast     what a model would run on a chip, for `steelkit explain`
launch_count the launches that a lazy graph stands for
"""
