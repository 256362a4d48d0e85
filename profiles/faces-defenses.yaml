description: For weighing defenses. As faces-quick, and posterior runs again without the smoother that one can mislead.
extends: faces-quick
inversion:
  attacks: [posterior, {name: posterior, smoother: null}, look-alike]
