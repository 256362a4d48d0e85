"""The plugins that ship with mia-eval. They are found and used just as a stranger's are."""

from mia_eval.sdk import Plugin, hookimpl
from mia_eval_builtin.attacks.brep_mi import BREPMI
from mia_eval_builtin.attacks.glass import GLASS
from mia_eval_builtin.attacks.glass_cma import BlackBoxGLASS, ConditionalGLASS
from mia_eval_builtin.attacks.glass_plus import GLASSPlus
from mia_eval_builtin.attacks.glass_shadow import QueryFreeGLASS
from mia_eval_builtin.attacks.gmi import GMI
from mia_eval_builtin.attacks.if_gmi import IFGMI
from mia_eval_builtin.attacks.inverse_network import InverseNetwork
from mia_eval_builtin.attacks.kedmi import KEDMI
from mia_eval_builtin.attacks.lm import LM
from mia_eval_builtin.attacks.lokt import LOKT
from mia_eval_builtin.attacks.lomma import LOMMA
from mia_eval_builtin.attacks.look_alike import LookAlike
from mia_eval_builtin.attacks.mi_face import MIFace
from mia_eval_builtin.attacks.mirror import Mirror
from mia_eval_builtin.attacks.plg_mi import PLGMI
from mia_eval_builtin.attacks.posterior import Posterior
from mia_eval_builtin.attacks.ppa import PPA
from mia_eval_builtin.attacks.ppdg import PPDG
from mia_eval_builtin.attacks.rlb_mi import RLBMI
from mia_eval_builtin.attacks.rmle import RMLE
from mia_eval_builtin.attacks.surrogate import Surrogate
from mia_eval_builtin.attacks.vmi import VMI
from mia_eval_builtin.defenses.adversarial import Adversarial
from mia_eval_builtin.defenses.alignment import AlignmentAware, Misalign
from mia_eval_builtin.defenses.bido import BiDO
from mia_eval_builtin.defenses.disco import DISCO
from mia_eval_builtin.defenses.dropout import Dropout
from mia_eval_builtin.defenses.mid import MID
from mia_eval_builtin.defenses.negative_smoothing import NegativeSmoothing
from mia_eval_builtin.defenses.noise_mask import NoiseMask
from mia_eval_builtin.defenses.nopeek import NoPeek
from mia_eval_builtin.defenses.shredder import Shredder
from mia_eval_builtin.defenses.siamese import Siamese
from mia_eval_builtin.defenses.ssd import SSD
from mia_eval_builtin.defenses.tl_dmi import TransferLearning
from mia_eval_builtin.judges.classifier import EvaluationModel
from mia_eval_builtin.judges.dinov2 import DINOv2
from mia_eval_builtin.judges.dlib import Dlib
from mia_eval_builtin.judges.facenet import FaceNet
from mia_eval_builtin.judges.inception import Inception
from mia_eval_builtin.priors.dcgan import DCGAN
from mia_eval_builtin.priors.linear import Linear
from mia_eval_builtin.priors.module import Module
from mia_eval_builtin.priors.spectrum import Spectrum
from mia_eval_builtin.priors.stylegan2 import StyleGAN2
from mia_eval_builtin.priors.vae import VAE
from mia_eval_builtin.smoothers.paa import PAA
from mia_eval_builtin.smoothers.taa import TAA


@hookimpl
def mia_eval_plugins() -> list[type[Plugin]]:
    return [
        *(Posterior, PPA, IFGMI, PPDG, GMI, KEDMI, LOMMA, PLGMI, VMI, MIFace),
        *(LookAlike, Surrogate, Mirror, RLBMI, BREPMI, LOKT),
        *(RMLE, LM, InverseNetwork, GLASS, GLASSPlus, BlackBoxGLASS, ConditionalGLASS, QueryFreeGLASS),
        *(Linear, Spectrum, StyleGAN2, DCGAN, VAE, Module),
        *(PAA, TAA),
        *(BiDO, NegativeSmoothing, TransferLearning, MID, SSD, Misalign, AlignmentAware),
        *(Dropout, DISCO, NoiseMask, Shredder, Adversarial, NoPeek, Siamese),
        *(FaceNet, Dlib, DINOv2, EvaluationModel, Inception),
    ]
