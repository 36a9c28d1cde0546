"""Train on several processes or machines, with DDP or FSDP2. The layers need nothing special.

torchrun --standalone --nproc-per-node 2 examples/distributed.py [--fsdp]
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from crosskern import AFMPool, Cross, CrossNet, FMPool

FIELDS, VALUES, EMBED_DIM, BATCH_SIZE = 6, 4, 8, 256


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = FIELDS * EMBED_DIM
        self.embedding = nn.Embedding(FIELDS * VALUES, EMBED_DIM)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self.stack, self.cross = CrossNet(width, 2), Cross(width)
        self.afm, self.fm = AFMPool(EMBED_DIM, 8), FMPool()
        self.head = nn.Linear(width + 2 * EMBED_DIM, 1)

    def forward(self, ids: Tensor) -> Tensor:
        e = self.embedding(ids + VALUES * torch.arange(FIELDS, device=ids.device))
        crossed = self.cross(e.flatten(1), self.stack(e.flatten(1)))
        return self.head(torch.cat([crossed, self.afm(e), self.fm(e)], 1)).squeeze(1).clone()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true", help="shard the weights too")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    rank, processes = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model: nn.Module = Model().to(options.device)
    if options.fsdp:
        mesh = init_device_mesh(options.device, (processes,))
        for module in *model.children(), model:
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)

    for step in range(1, 41):
        # Made-up rows, whose label says whether two fields agree. Each process takes its share.
        ids = torch.randint(VALUES, (BATCH_SIZE, FIELDS)).chunk(processes)[rank].to(options.device)
        labels = (ids[:, 0] == ids[:, 1]).float()
        optimiser.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(ids), labels)
        loss.backward()
        optimiser.step()
        if step % 10 == 0:
            mean_loss = loss.detach() / processes
            dist.all_reduce(mean_loss)
            if rank == 0:
                print(f"step {step}: loss {mean_loss.item():.6f}")
    dist.barrier()
    dist.destroy_process_group()
    # A gloo thread that is still freeing its last tensor when Python exits aborts the process.
    time.sleep(0.5)


if __name__ == "__main__":
    main()
