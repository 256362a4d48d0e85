description: Peng et al. 2025, the tables of PPA at 224 pixels, with and without defenses. It needs a GPU.
model:
  assume: {size: 224, mean: 0.5, std: 0.5}
prior: {name: stylegan2, weights: ffhq}
judge: facenet
precision: float32
framing: fixed
inversion:
  classes: 100
  attacks:
    - &ppa {name: ppa, preset: published, pool: 2000, candidates: 100, steps: 70, final_views: 0}
    - {<<: *ppa, smoother: {name: paa, samples: 50, strength: 0.05}}
    - {<<: *ppa, smoother: {name: taa, samples: 50}}
    - look-alike
alignment: {smoothers: [paa, taa], points: 9, images: 0}
papers: {accuracy: {name: classifier, arch: inception_v3}, face_distance: facenet}
