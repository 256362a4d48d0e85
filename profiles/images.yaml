description: Any other kind of image, with a prior fitted to --public and a generic judge.
data: {classes_are: categories}
prior: [{name: linear, weights: public, mirror: false}, spectrum]
judge: {name: dinov2, size: 112}
precision: auto
inversion:
  classes: 100
  attacks:
    - {name: posterior, smoother: {name: taa, samples: 1, flip: 0}}  # a digit or a shoe is not its mirror image
    - look-alike
reconstruction:
  splits: auto
  images: 40
  attacks:
    - {name: glass, steps: 150, pixel_steps: 150}
alignment:
  samples: 32
  smoothers: [{name: paa, samples: 20}, {name: taa, samples: 20}]
papers: null
