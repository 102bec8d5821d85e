"""The methods by name."""

from detfs.classification.methods.base import Method
from detfs.classification.methods.egnn import EGNN, JointEGNN, TransductiveEGNN
from detfs.classification.methods.graph_prototypes import (
    GraphPrototypes,
    TransductiveGraphPrototypes,
)
from detfs.classification.methods.imprinting import Imprinting, WeightGenerator
from detfs.classification.methods.linear_probe import LinearProbe
from detfs.classification.methods.maml import MAML, FirstOrderMAML
from detfs.classification.methods.matching_network import Matching
from detfs.classification.methods.nearest_neighbor import Nearest
from detfs.classification.methods.prototypical_network import Folding, Prototypical
from detfs.classification.methods.relation_network import Relation
from detfs.classification.methods.repmet import RepMetClassifier
from detfs.classification.methods.siamese_network import Siamese
from detfs.errors import ConfigError

METHODS: dict[str, type[Method]] = {
    "nearest": Nearest,
    "linear": LinearProbe,
    "prototypical": Prototypical,
    "folding": Folding,
    "matching": Matching,
    "imprinting": Imprinting,
    "repmet": RepMetClassifier,
    "siamese": Siamese,
    "relation": Relation,
    "generator": WeightGenerator,
    "maml": MAML,
    "maml-first-order": FirstOrderMAML,
    "egnn": EGNN,
    "egnn-transductive": TransductiveEGNN,
    "egnn-joint": JointEGNN,
    "graph-prototypes": GraphPrototypes,
    "graph-prototypes-transductive": TransductiveGraphPrototypes,
}
# Files of model format 4 store `GraphPrototypes` under EGNN's names.
GRAPH_PROTOTYPE_NAMES = {
    "egnn": "graph-prototypes",
    "egnn-transductive": "graph-prototypes-transductive",
}
DEFAULT_METHOD = "linear"


def get_method_class(name: str) -> type[Method]:
    if name not in METHODS:
        raise ConfigError(f"Unknown method {name!r}. Choose from {', '.join(METHODS)}.")
    return METHODS[name]
