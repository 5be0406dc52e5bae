# What each part of Dual-Glance adds where there are only boxes.
base: dual_glance/pisc_boxes
sweep:
  variants:
    full: {model.attention: true}
    first glance alone: {model.second_glance: false}
    no attention: {model.attention: false}
    two stages: {model.first_share: 0.5}
    balanced classes: {model.balance: 1}
    # The paper's formulas and training, with the other people's boxes as the regions.
    BBox: {model.relative: false, model.balance: 1, model.second_glance: false}
    Dual-Glance: {model.relative: false, model.balance: 1, model.first_share: 0.5}
  baseline: full
