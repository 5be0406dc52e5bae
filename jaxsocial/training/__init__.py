"""The trainer, which serves every model. It knows them only as `models.base.Model`.

Runs that can share a compiled step train together as a *group*, under `vmap`. `jaxsocial train`
is a group of one, and a sweep trains larger ones. One `train` goes like this:

1. **Check** (`commands.train_run`). `make_step_fns` and `RunPlanner` refuse whatever does not fit
   the dataset, before anything is written. Then the run's directory is locked, and `Run.begin`
   creates it or recognises the run to resume.
2. **Define the step** (`step.py`). `StepFns` holds the pure `init`, `infer` and `step` of one run.
   Whatever may differ between the runs of a group is an argument of these, the `RunParams`
   (`constants.py`). All else in the config is compiled in. `optimizer.py` builds the Optax
   transformation inside the step, so that the learning rate can be such an argument.
3. **Compile** (`compile.py`). `MeshFns` maps those functions over the runs with `vmap`, and over a
   mesh of runs by data with `shard_map`. `sharding.py` puts the runs' arrays and each step's inputs
   on that mesh. `compile_training` chooses where the dataset goes (on each device, sharded or
   streamed), loads it, and returns the `CompiledSteps`, with a step for each stage of the model.
4. **Restore or initialise** (`loop.RunGroup`). A run takes up from its latest checkpoint. A new one
   measures its feature statistics and draws random weights, some of which `warm_start.py`
   replaces with pretrained ones or with those of `train.init_from`.
5. **Train** (`loop.fit`). The host dispatches steps ahead of the devices, and validates at each
   checkpoint. A thread writes the metrics and checkpoints, and the user's callbacks are told of
   them (`writer.py`). A signal or `train.patience` may end it early (`stopping.py`).
6. **Test** (`loop.fit` again). The checkpoint that was best on validation data is scored
   (`evaluation.py`), which is the only look at test data, and the result is written.

`evaluate.py` is `jaxsocial evaluate`, which scores a trained run again with the same machinery.

On several hosts, all of them run this code in step, and only the first one writes.
"""
