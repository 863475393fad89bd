"""Semi-automatic parallelism: place the tensors of your own model on meshes, and keep FP32 gradients."""

from torch.distributed.tensor import Partial, Replicate, Shard

from maingrad.auto.api import decorate, full_gradients, full_parameters, shard_optimizer
from maingrad.auto.checkpoints import load_state_dict, save_state_dict
from maingrad.auto.layers import shard_layer
from maingrad.auto.loader import shard_dataloader
from maingrad.auto.mesh import ProcessMesh
from maingrad.auto.scaler import shard_scaler
from maingrad.auto.sharding import ShardingStage1, ShardingStage2, ShardingStage3
from maingrad.auto.static import DistModel, to_static
from maingrad.auto.tensors import reshard, shard_tensor, unshard_dtensor

__all__ = [
    "DistModel",
    "Partial",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "ShardingStage1",
    "ShardingStage2",
    "ShardingStage3",
    "decorate",
    "full_gradients",
    "full_parameters",
    "load_state_dict",
    "reshard",
    "save_state_dict",
    "shard_dataloader",
    "shard_layer",
    "shard_optimizer",
    "shard_scaler",
    "shard_tensor",
    "to_static",
    "unshard_dtensor",
]
