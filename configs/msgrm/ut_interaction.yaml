# MSGRM on UT-Interaction, leaving out one sequence at a time.
base: msgrm/demo
sweep:
  grid:
    data.fold: all
