# The training defenses on the standard test model. Put lfw-112.zip, or a link to it, beside this file.
private: lfw-112.zip/private/train
holdout: lfw-112.zip/private/test
profile: faces-quick
set: {papers: null, framing: fixed}
defenses:
  - negative-smoothing
  - bido
  - {name: bido, label: bido (COCO), measure: coco, inputs: 1, labels: 50}
  - {name: tl-dmi, train: {init: timm/resnet18.tv_in1k, learning_rate: 0.02}}
  - mid
  - {name: misalign, label: misalign, images: 16}
