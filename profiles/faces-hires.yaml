description: A release audit of a 224-pixel face model on a GPU, with StyleGAN2, PPA with TAA, and GLASS.
model:
  assume: {size: 224, mean: 0.5, std: 0.5}  # used only where there are no images to measure it on
data: {classes_are: people}
prior: [{name: stylegan2, weights: ffhq, largest_on_cpu: 256}, linear]
judge: [facenet, dlib, dinov2]
precision: auto
inversion:
  classes: 100
  attacks:
    - name: ppa
      steps: 70
      candidates: 20
    - {name: posterior, prior: linear}
    - look-alike
reconstruction:
  splits: auto
  images: 40
  attacks:
    - {name: glass, steps: 1000, pixel_steps: 500}
    - {name: rmle, steps: 2000}
alignment:
  samples: 32
  points: 3
  smoothers: [paa, taa]
papers: {accuracy: classifier, face_distance: facenet, distribution: inception}

on_cpu:
  inversion.classes: 40
  inversion.attacks.ppa.pool: 500
  inversion.attacks.ppa.candidates: 4
  inversion.attacks.ppa.survivors: 1
  inversion.attacks.look-alike.pool: 2000
  reconstruction.images: 8
  reconstruction.attacks.glass.restarts: 2
  reconstruction.attacks.glass.restart_steps: 40
  reconstruction.attacks.glass.steps: 120
  reconstruction.attacks.glass.pixel_steps: 100
  reconstruction.attacks.rmle.steps: 200
  alignment.samples: 8
  alignment.images: 8
  papers.accuracy: null
  papers.distribution: null
