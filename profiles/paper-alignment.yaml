description: Peng et al. 2025, the table of alignment-aware training. GMI with LOM, and the score at training images.
extends: paper-lomma
prior: {name: stylegan2, weights: public}
inversion:
  attacks:
    - {name: gmi, loss: lom, candidates: 100, steps: 100, learning_rate: 0.001, final_views: 0}
    - look-alike
alignment: {images: 2700, prior: {name: vae, black: 0}}
