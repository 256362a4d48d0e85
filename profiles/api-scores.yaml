description: A face model that will be served with its scores, and not released. No attack sees the weights.
extends: faces-quick
inversion:
  attacks:
    - {name: look-alike, milestones: 3}
    - surrogate
    - {name: mirror, budget: 1000000, prior: {name: linear, directions: 100}}
reconstruction: null
alignment: null

on_cpu:
  inversion.attacks.mirror.budget: 60000
  inversion.attacks.mirror.population: 30
