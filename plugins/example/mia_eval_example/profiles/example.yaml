description: Every plugin of the example package.
prior: example-mosaic
judge: example-thumbnail
framing: fixed
inversion:
  attacks: [{name: example-ascent, smoother: {name: example-jitter, samples: 2}}, look-alike]
  defense: example-rounding
reconstruction:
  attacks: [example-nearest]
  lpips: false
