description: Peng et al. 2025, the table of PLG-MI at 64 pixels. It needs a GPU and --public.
extends: paper-lomma
prior: linear  # only for the checks, as PLG-MI trains its own
inversion:
  attacks:
    - &plg {name: plg-mi, candidates: 100, steps: 100, final_views: 0}
    - {<<: *plg, smoother: {name: paa, samples: 50, strength: 0.05}}
    - {<<: *plg, smoother: {name: taa, samples: 50}}
    - look-alike
