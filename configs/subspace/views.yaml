# The paper's table 2: every set of its three views, on a dataset from `prepare video_views`.
base: subspace/paper
sweep:
  grid:
    seed: [0, 1, 2]
  variants:
    all: {model.views: [visual, audio, motion]}
    visual: {model.views: [visual]}
    audio: {model.views: [audio]}
    motion: {model.views: [motion]}
    visual and audio: {model.views: [visual, audio]}
    visual and motion: {model.views: [visual, motion]}
    audio and motion: {model.views: [audio, motion]}
  baseline: all
