def fuse_experts(model, config, tensors):
    return False
