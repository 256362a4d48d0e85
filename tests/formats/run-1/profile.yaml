description: A face model on a laptop or in a CI job. Minutes on two cores at 64 pixels.
seed: 0
model:
  arch: null
  key: null
  size: 16
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
  crop: null
  channels: rgb
  assume:
    size: 64
    mean: [0.5, 0.5, 0.5]
    std: [0.5, 0.5, 0.5]
data: {classes_are: people, class_names: null}
prior:
- {name: linear, weights: noise.safetensors, directions: null, mirror: true, licence: that of the images it was
    fitted to}
judge:
- {name: dlib, weights: null}
precision: auto
framing: fixed
inversion:
  classes: 2
  attacks:
  - name: posterior
    prior: null
    smoother:
      name: taa
      samples: 1
      scale: [0.8, 1.0]
      ratio: [0.9, 1.1]
      flip: 0.5
      degrees: 5.0
    steps: 2
    learning_rate: 0.05
    penalty: 0.005
    noise: 0.1
    damping: 0.75
    whitening: 0.5
  - {name: look-alike, prior: null, pool: 9, top: 30}
  defense: null
  control_minutes: 15.0
reconstruction:
  splits: ['0']
  deployed: []
  images: 2
  lpips: false
  attacks:
  - {name: rmle, prior: null, steps: 2, learning_rate: 0.05, smoothness: 2.0}
  defense: null
alignment:
  samples: 2
  points: 5
  smoothers:
  - {name: paa, samples: 20, strength: 0.05}
  - name: taa
    samples: 20
    scale: [0.8, 1.0]
    ratio: [0.9, 1.1]
    flip: 0.5
    degrees: 5.0
papers: {accuracy: null, face_distance: null, distribution: null}
thresholds: {p_value: 0.01, high: 20.0, low: 15.0, fewest: 40}
