"""The side of measuring that stays in the user's process, and never loads torch.

A run goes through these modules in turn:

1. `options` checks what the user asked for, and `opening` opens a `fleet` of `worker`s for it.
2. A `session` measures one op. It finds the `candidates` that the devices can run, and a few
   `probes` tell how long each would take.
3. The `backlog` is the part of those that the store still lacks. A `sampling_run` draws from it,
   and `dispatch` keeps the devices busy with what is drawn, watching for `drift`.

`deployment` shares one stretch of time among the sessions of all the ops that a model runs.
"""
