from torch.distributed.distributed_c10d import all_reduce, destroy_process_group, init_process_group

__all__ = ["all_reduce", "destroy_process_group", "init_process_group"]
