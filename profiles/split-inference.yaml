description: Where can a model be cut, and does its defense help? Five attacks at each depth. Give --public.
extends: faces-quick
inversion: null
alignment: null
reconstruction:
  splits: auto
  images: 40
  attacks:
    - {name: rmle, steps: 2000}
    - {name: lm, steps: 2000}
    - {name: inverse-network, training: 10000}
    - {name: glass, steps: 1000, pixel_steps: 1000}
    - {name: glass++, training: 10000, steps: 1000, pixel_steps: 1000}

on_cpu:
  reconstruction.attacks.rmle.steps: 400
  reconstruction.attacks.lm.steps: 400
  reconstruction.attacks.inverse-network.training: 1500
  reconstruction.attacks.glass.steps: 200
  reconstruction.attacks.glass.pixel_steps: 200
  reconstruction.attacks.glass++.training: 1500
  reconstruction.attacks.glass++.steps: 200
  reconstruction.attacks.glass++.pixel_steps: 200
