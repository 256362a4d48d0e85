description: Li et al. 2023, the tables of five attacks by depth and by defense, at 64 pixels. It needs a GPU and --public.
model:
  assume: {size: 64, mean: 0.5, std: 0.5}
prior: {name: stylegan2, weights: public}
judge: [facenet, dlib]
precision: float32
framing: fixed
reconstruction:
  splits: auto
  images: 40
  attacks:
    - {name: rmle, steps: 20000, restraint: 1}
    - {name: lm, steps: 20000}
    - {name: inverse-network, training: 75000}
    - {name: glass, steps: 8000, restarts: 100, restart_steps: 200, pixel_steps: 0, restraint: 1}
    - {name: glass++, training: 75000, encoder_training: 75000, steps: 8000, pixel_steps: 0}
papers: null
