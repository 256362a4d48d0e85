description: A face model that will be served with its top label alone. It can show a leak, and cannot earn low.
extends: faces-quick
inversion:
  attacks:
    - {name: brep-mi, budget: 1000000, prior: {name: linear, directions: 100}}
    - name: lokt
      budget: 1000000
      generator: prior
      gan_steps: 2000
      critic_steps: 1
      gan_batch: 64
      gan_channels: 16
      gan_size: 32
      images: 5000
      surrogates: [compact]
      training: 10000
      steps: 100
reconstruction: null
alignment: null

on_cpu:
  inversion.attacks.brep-mi.budget: 60000
  inversion.attacks.brep-mi.pool: 10000
  inversion.attacks.lokt.budget: 60000
  inversion.attacks.lokt.gan_steps: 300
  inversion.attacks.lokt.gan_batch: 32
  inversion.attacks.lokt.images: 500
  inversion.attacks.lokt.training: 1500
  inversion.attacks.lokt.candidates: 1
  inversion.attacks.lokt.steps: 60
