description: The 64-pixel benchmark, with GMI, KEDMI, LOMMA and PLG-MI. It trains three GANs, so give --public and a GPU.
extends: faces-quick
prior: [dcgan, linear]
inversion:
  attacks:
    - gmi
    - kedmi
    - {name: lomma, base: {name: kedmi}}
    - plg-mi
    - {name: posterior, prior: linear}
    - look-alike
reconstruction: null
alignment: {points: 3}
papers: {accuracy: classifier}

on_cpu:
  prior.dcgan: {name: dcgan, steps: 3000, critic_steps: 2, batch: 16, channels: 24}
  inversion.attacks.gmi: {name: gmi, candidates: 1, steps: 200}
  inversion.attacks.kedmi: &kedmi
    {name: kedmi, gan_steps: 1000, critic_steps: 1, gan_batch: 32, gan_channels: 16, gan_size: 32, steps: 300, candidates: 2}
  inversion.attacks.lomma: {name: lomma, base: *kedmi, students: [compact], training: 1000}
  inversion.attacks.plg-mi:
    {name: plg-mi, gan_steps: 1000, critic_steps: 2, gan_batch: 32, gan_channels: 16, gan_size: 32, steps: 60, candidates: 1}
  alignment.samples: 8
