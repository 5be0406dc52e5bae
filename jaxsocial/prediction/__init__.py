"""The steps of `predict`: finding inputs, reading, scoring, and writing the answers."""
