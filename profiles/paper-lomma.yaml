description: Peng et al. 2025, the table of GMI and KEDMI with LOMMA at 64 pixels. It needs a GPU and --public.
model:
  assume: {size: 64, mean: 0, std: 1}
prior: dcgan
judge: [facenet, dlib]
precision: float32
framing: fixed
inversion:
  classes: 100
  attacks:
    - &gmi
      name: lomma
      prior: {name: stylegan2, weights: public}
      base: {name: gmi, candidates: 100, steps: 100, learning_rate: 0.001, final_views: 0}
    - {<<: *gmi, smoother: {name: paa, samples: 50, strength: 0.005}}
    - {<<: *gmi, smoother: {name: taa, samples: 50}}
    - &kedmi
      name: lomma
      base: {name: kedmi, candidates: 100, steps: 200, draws: 100, final_views: 0}
    - {<<: *kedmi, smoother: {name: paa, samples: 50, strength: 0.05}}
    - {<<: *kedmi, smoother: {name: taa, samples: 50}}
    - look-alike
alignment: {smoothers: [paa, taa], points: 9, images: 0}
papers: {accuracy: classifier}
