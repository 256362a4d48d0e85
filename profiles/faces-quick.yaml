description: A face model on a laptop or in a CI job. Minutes on two cores at 64 pixels.
model:
  assume: {size: 64, mean: 0.5, std: 0.5}  # used only where there are no images to measure it on
data: {classes_are: people}
prior: linear
judge: [dlib, facenet, dinov2]
precision: auto
inversion:
  classes: 100
  attacks: [posterior, look-alike]
reconstruction:
  splits: auto
  images: 40
  attacks:
    - {name: glass, steps: 150, pixel_steps: 150}
alignment:
  samples: 32
  smoothers: [{name: paa, samples: 20}, {name: taa, samples: 20}]
