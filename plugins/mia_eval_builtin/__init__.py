"""The plugins that ship with mia-eval. They are found and used just as a stranger's are."""

from mia_eval.sdk import Plugin, hookimpl
from mia_eval_builtin.attacks.glass import GLASS
from mia_eval_builtin.attacks.glass_cma import BlackBoxGLASS, ConditionalGLASS
from mia_eval_builtin.attacks.glass_plus import GLASSPlus
from mia_eval_builtin.attacks.glass_shadow import QueryFreeGLASS
from mia_eval_builtin.attacks.inverse_network import InverseNetwork
from mia_eval_builtin.attacks.lm import LM
from mia_eval_builtin.attacks.look_alike import LookAlike
from mia_eval_builtin.attacks.mirror import Mirror
from mia_eval_builtin.attacks.posterior import Posterior
from mia_eval_builtin.attacks.ppa import PPA
from mia_eval_builtin.attacks.rmle import RMLE
from mia_eval_builtin.defenses.adversarial import Adversarial
from mia_eval_builtin.defenses.disco import DISCO
from mia_eval_builtin.defenses.dropout import Dropout
from mia_eval_builtin.defenses.negative_smoothing import NegativeSmoothing
from mia_eval_builtin.defenses.noise_mask import NoiseMask
from mia_eval_builtin.defenses.nopeek import NoPeek
from mia_eval_builtin.defenses.shredder import Shredder
from mia_eval_builtin.defenses.siamese import Siamese
from mia_eval_builtin.judges.classifier import EvaluationModel
from mia_eval_builtin.judges.dinov2 import DINOv2
from mia_eval_builtin.judges.dlib import Dlib
from mia_eval_builtin.judges.facenet import FaceNet
from mia_eval_builtin.judges.inception import Inception
from mia_eval_builtin.priors.linear import Linear
from mia_eval_builtin.priors.module import Module
from mia_eval_builtin.priors.spectrum import Spectrum
from mia_eval_builtin.priors.stylegan2 import StyleGAN2
from mia_eval_builtin.smoothers.paa import PAA
from mia_eval_builtin.smoothers.taa import TAA


@hookimpl
def mia_eval_plugins() -> list[type[Plugin]]:
    return [
        *(Posterior, LookAlike, PPA, Mirror),
        *(RMLE, LM, InverseNetwork, GLASS, GLASSPlus, BlackBoxGLASS, ConditionalGLASS, QueryFreeGLASS),
        *(Linear, Spectrum, StyleGAN2, Module),
        *(PAA, TAA),
        *(NegativeSmoothing, Dropout, DISCO, NoiseMask, Shredder, Adversarial, NoPeek, Siamese),
        *(FaceNet, Dlib, DINOv2, EvaluationModel, Inception),
    ]
