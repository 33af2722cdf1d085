# What `python launch.py` runs when given no entry or script. The launcher's own keys are in docs/reference.md.
defaults:
  - project: classify
  - _self_
