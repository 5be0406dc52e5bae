# What each part of MSGRM adds on UT-Interaction. The first four rows are the paper's ablation.
base: msgrm/ut_interaction
model: {lstm: true, lstm_in_head: true, query: frame, gates: one}
data: {objects: 1}
sweep:
  grid:
    seed: [0, 1, 2]
  variants:
    full: {model.scales: [1, 2, 4], model.attention: true}
    one scale: {model.scales: [1], model.attention: true}
    no attention: {model.scales: [1, 2, 4], model.attention: false}
    one scale without attention: {model.scales: [1], model.attention: false}
    # As many weights as `full`, but no shorter windows: do scales help, or only their weights?
    three full windows: {model.scales: [1, 1, 1], model.attention: true}
    no graph: {model.scales: [1, 2, 4], model.attention: true, model.graph: false}
    LSTM alone: {model.inputs: none}
  baseline: full
