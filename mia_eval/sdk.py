"""All that a plugin needs. The built-in plugins import nothing else from the engine."""

from mia_eval import hookimpl
from mia_eval.contracts.attacks import (
    Artefact,
    Context,
    GradientAttack,
    Inversion,
    InversionAttack,
    InversionContext,
    Milestone,
    PriorOption,
    QueryAttack,
    ReconstructionAttack,
    ReconstructionContext,
    SmootherOption,
)
from mia_eval.contracts.base import Plugin
from mia_eval.contracts.defenses import Batch, Defense, FeatureLoss, SplitDefense, Training
from mia_eval.contracts.discovery import manager as plugin_manager
from mia_eval.contracts.framing import FramedPrior
from mia_eval.contracts.judges import Judge, JudgeContext, JudgePlugin
from mia_eval.contracts.priors import Prior, PriorPlugin
from mia_eval.contracts.registry import chooser
from mia_eval.contracts.smoothers import Smoother
from mia_eval.data.pixels import resize, to_bytes
from mia_eval.data.sets import ImageSet, load_photos
from mia_eval.measure.alignment import Tangents
from mia_eval.networks.pretrained import new_network, pretrained_weights
from mia_eval.networks.programs import call_factory
from mia_eval.search.descent import Descent, ImageLoss, Stage, Step
from mia_eval.search.evolution import Evolution, Strategy, evolve, take_best
from mia_eval.search.streams import Streams
from mia_eval.search.views import random_views
from mia_eval.support.batches import in_batches, map_batches
from mia_eval.support.console import progress
from mia_eval.support.errors import InputError, Unavailable
from mia_eval.support.files import existing_file, package_folder
from mia_eval.support.host import Host, Weights
from mia_eval.support.old_torch_files import as_archive
from mia_eval.support.precision import draws_in_bfloat16
from mia_eval.support.products import FrozenLinear, freeze_linears
from mia_eval.support.rehearsal import rehearsed
from mia_eval.support.tensors import Tensors, read_weights, tensors_sha256
from mia_eval.target.access import Access, ClientView, TargetView

__all__ = [
    "Access",
    "Artefact",
    "Batch",
    "ClientView",
    "Context",
    "Defense",
    "Descent",
    "Evolution",
    "FeatureLoss",
    "FramedPrior",
    "FrozenLinear",
    "GradientAttack",
    "Host",
    "ImageLoss",
    "ImageSet",
    "InputError",
    "Inversion",
    "InversionAttack",
    "InversionContext",
    "Judge",
    "JudgeContext",
    "JudgePlugin",
    "Milestone",
    "Plugin",
    "Prior",
    "PriorOption",
    "PriorPlugin",
    "QueryAttack",
    "ReconstructionAttack",
    "ReconstructionContext",
    "Smoother",
    "SmootherOption",
    "SplitDefense",
    "Stage",
    "Step",
    "Strategy",
    "Streams",
    "Tangents",
    "TargetView",
    "Tensors",
    "Training",
    "Unavailable",
    "Weights",
    "as_archive",
    "call_factory",
    "chooser",
    "draws_in_bfloat16",
    "evolve",
    "existing_file",
    "freeze_linears",
    "hookimpl",
    "in_batches",
    "load_photos",
    "map_batches",
    "new_network",
    "package_folder",
    "plugin_manager",
    "pretrained_weights",
    "progress",
    "random_views",
    "read_weights",
    "rehearsed",
    "resize",
    "take_best",
    "tensors_sha256",
    "to_bytes",
]
